"""Choosing and claiming the folder that a command writes to."""

import filecmp
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vggzoo.errors import RunError
from vggzoo.files import exclusive, replacing, write_text
from vggzoo.runs.sharing import shareable

FORMAT = 1
"""Of `results.json` and the files that it describes."""


def default_folder(data: Path, settings: object) -> Path:
    """The same for the same job, so that it resumes, and different for another, so that nothing is overwritten."""
    data = data.resolve()
    return Path("runs", f"{data.stem[:60]}-{hashlib.sha256(ascii((str(data), settings)).encode()).hexdigest()[:6]}")


def mark_of(folder: Path, command: str) -> Path:
    return folder / f".vggzoo-{command}"


@contextmanager
def claimed(folder: Path, command: str) -> Iterator[None]:
    """Hold a folder that is new, empty, or an earlier run of this command."""
    mark = mark_of(folder, command)
    if os.path.isdir(folder) and not os.path.exists(mark):  # noqa: PTH110, PTH112 (pathlib raises on a bad path)
        others = sorted(path.name for path in folder.glob("[!.]*"))
        if others and read_results(folder).get("run") != command:  # a copy may lack the hidden mark
            raise RunError(
                f"{folder} holds files that `vggzoo {command}` did not write, such as {others[0]}. "
                "Choose a new or empty folder for --out."
            )
    with exclusive(folder):
        mark.touch()
        yield


def read_results(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none that can be read."""
    try:
        return dict(json.loads((folder / "results.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_results(folder: Path, command: str, results: dict[str, Any]) -> dict[str, Any]:
    """Returns them with their full paths, which the file leaves out."""
    results = {"format": FORMAT, "run": command, **results}
    write_text(folder / "results.json", json.dumps(shareable(results)[0], indent=1, allow_nan=False) + "\n")
    return results


def write_lines(path: Path, records: Iterable[object], dependents: Iterable[Path] = ()) -> None:
    """A JSON object a line. If that changes the file, its `dependents` are removed first."""
    with replacing(path) as draft:
        with draft.open("w", encoding="ascii") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        for dependent in () if path.exists() and filecmp.cmp(draft, path, shallow=False) else dependents:
            dependent.unlink(missing_ok=True)
