"""The rows that measure whole processes, with warm caches: their time from start to end, or their peak memory."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.race import OURS, PLAIN, is_peer
from benchmarks.races import Bench
from benchmarks.released import Released
from vggzoo.models.load import load_model
from vggzoo.models.registry import DEFAULT_MODEL
from vggzoo.weights.folder import save_folder

VGGZOO = (sys.executable, "-m", "vggzoo")
SCRIPT = (sys.executable, Path(__file__).with_name("plain_script.py"))

# A child's peak starts at its parent's, so a small process stands between.
_PEAK = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:], stdout=s.DEVNULL); print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"  # noqa: E501


def milliseconds(command: Sequence[object], environment: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), env=environment, check=True, capture_output=True)
    return 1000 * (time.perf_counter() - start)


def megabytes(command: Sequence[object], environment: dict[str, str]) -> float:
    watched = [sys.executable, "-c", _PEAK, *map(str, command)]
    peak = int(subprocess.run(watched, env=environment, check=True, capture_output=True).stdout)
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


@dataclass(frozen=True)
class Duel:
    title: str
    commands: dict[str, Sequence[object]]
    memory: bool = False
    out: Path | None = None
    released: Released | None = None
    """Runs our command too."""

    def run(self, rounds: int) -> dict[str, object]:
        commands = self.commands | ({self.released.name: self.commands[OURS]} if self.released else {})

        def measure(name: str, warm: bool = True) -> float:
            if self.out:
                shutil.rmtree(self.out, ignore_errors=True)
            if is_peer(name):  # once it has its weights, it pays neither for our start-up file nor for asking the Hub
                changes = {"VGGZOO_NO_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"} if warm else {}
            else:
                changes = {} if name == OURS else self.released.environment
            return (megabytes if self.memory else milliseconds)(commands[name], os.environ | changes)

        for name in commands:
            measure(name, warm=False)
        measured = [{name: measure(name) for name in commands} for _ in range(1 if self.memory else rounds)]
        medians = {name: statistics.median(one[name] for one in measured) for name in commands}
        return {"title": self.title, "unit": "MB" if self.memory else "ms", "medians": medians}


def predict(bench: Bench, own_model: bool = False) -> Duel:
    """`own_model` is a folder such as `train` and `weights import` write."""
    [photo], folder = bench.some(1), bench.scratch / "own"
    ours = [*VGGZOO, "predict", photo, "--device", "cpu"]
    if own_model:
        save_folder(load_model(DEFAULT_MODEL), folder, origin="D", licence="bsd-3-clause")
        ours += ["--model", folder]
    title = "`predict`, one photo" + ", a model's folder" * own_model + ", whole process"
    commands = {PLAIN: [*SCRIPT, "predict", 256, photo], OURS: ours}
    return Duel(title, commands, released=None if own_model else bench.released)


def show_help(bench: Bench) -> Duel:
    return Duel("`--help`", {"`import timm`": [sys.executable, "-c", "import timm"], OURS: [*VGGZOO, "--help"]})


def extract(bench: Bench, short_side: int, count: int, memory: bool = False) -> Duel:
    folder, out = tempfile.mkdtemp(dir=bench.scratch), bench.scratch / "run"
    files = [shutil.copy(photo, folder) for photo in bench.some(count)]
    ours = [*VGGZOO, "extract", folder, "--scales", short_side, "--out", out, "--device", "cpu"]
    commands = {PLAIN: [*SCRIPT, "extract", short_side, *files], OURS: ours}
    title = f"peak memory of `extract`, Q={short_side}" if memory else f"`extract`, {count} photos, whole process"
    return Duel(title, commands, memory, out, bench.released)
