"""Choosing and claiming the folder that a command writes to."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vggzoo.errors import RunError
from vggzoo.files import exclusive, replacing, write_text

FORMAT = 1
"""Of `results.json` and the files that it describes."""


def default_folder(data: Path, settings: object) -> Path:
    """The same for the same job, so that it resumes, and different for another, so that nothing is overwritten."""
    data = data.resolve()
    return Path("runs", f"{data.stem[:60]}-{hashlib.sha256(ascii((str(data), settings)).encode()).hexdigest()[:6]}")


@contextmanager
def claimed(folder: Path, command: str) -> Iterator[None]:
    """Hold a folder that is new, empty, or an earlier run of this command."""
    mark = folder / f".vggzoo-{command}"
    if folder.is_dir() and not mark.exists():
        others = sorted(path.name for path in folder.glob("[!.]*"))
        if others and not _is_run_of(folder, command):
            raise RunError(
                f"{folder} holds files that `vggzoo {command}` did not write, such as {others[0]}. "
                "Choose a new or empty folder for --out."
            )
    with exclusive(folder):
        write_text(mark, "")
        yield


def _is_run_of(folder: Path, command: str) -> bool:
    """For a run that was copied without its hidden files."""
    try:
        return json.loads((folder / "results.json").read_bytes())["run"] == command
    except (OSError, ValueError, LookupError, TypeError):
        return False


def write_results(folder: Path, command: str, results: dict[str, Any]) -> dict[str, Any]:
    results = {"format": FORMAT, "run": command, **results}
    write_text(folder / "results.json", json.dumps(results, indent=1, allow_nan=False) + "\n")
    return results


def write_lines(path: Path, records: Iterable[object]) -> None:
    """A JSON object a line."""
    with replacing(path) as draft, draft.open("w", encoding="ascii") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
