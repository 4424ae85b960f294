"""An earlier vggzoo as a contender. It runs from its checkout, in processes of its own and with its own cache."""

import os
import pickle
import subprocess
import sys
import tomllib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.race import OURS


@dataclass(frozen=True)
class Released:
    checkout: Path
    cache: Path

    @property
    def name(self) -> str:
        project = tomllib.loads((self.checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        return f"{OURS} {project['version']}"

    @property
    def environment(self) -> dict[str, str]:
        return {
            "PYTHONPATH": os.pathsep.join(str(self.checkout / part) for part in ("", "plugins", "recipes")),
            "PYTHONSAFEPATH": "1",  # or the current folder's vggzoo could come first
            "VGGZOO_CACHE": str(self.cache),
        }


class ReleasedExtractor:
    """That version's `Extractor`, in a process that waits between calls and ends when this object does."""

    def __init__(self, released: Released, model: str, **options: object) -> None:
        command = [sys.executable, Path(__file__).with_name("released_child.py"), released.checkout]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._child = subprocess.Popen(command, env=os.environ | released.environment, **pipes)
        weakref.finalize(self, self._child.communicate)
        self._ask((model, options))

    def transform(self, files: Sequence[Path]) -> np.ndarray:
        return self._ask(files)

    def _ask(self, question: object) -> np.ndarray:
        pickle.dump(question, self._child.stdin)
        self._child.stdin.flush()
        if not self._child.stdout.peek(1):
            raise RuntimeError(f"The released version ended with status {self._child.wait()}.")
        return pickle.load(self._child.stdout)
