"""People pass on a run's results, report and classifier. Those say nothing of the folders on their machine."""

# ruff: noqa: PTH111, PTH117 (these are strings, and pathlib raises without a home)

import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vggzoo.errors import WeightsError
from vggzoo.files import write_text
from vggzoo.weights.hub import CONFIG

_PICTURE_KEYS = "path", "test", "train"
_MODEL_FOLDERS = ".models.json"


def shareable(results: dict[str, Any]) -> tuple[dict[str, Any], Callable[[str], Path]]:
    """`results` without absolute paths, and a function from a picture's path in them to its file."""
    root, paths = Path(results["data"]), list[str]()
    _each_picture(results, paths.append)
    short = _shortened(filter(os.path.isabs, paths))
    files = {name: path for path, name in short.items()}
    shared = _each_picture(results, lambda path: short.get(path, path))
    return shared | {"data": root.name}, lambda path: root / files.get(path, path)


def _each_picture(value: Any, change: Callable[[str], Any], key: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _each_picture(item, change, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_picture(item, change) for item in value]
    return change(value) if key in _PICTURE_KEYS and isinstance(value, str) else value


def _shortened(paths: Iterable[str]) -> dict[str, str]:
    """As few of each path's last names as tell them all apart, and at least a folder's and the file's."""
    parts = {path: Path(path).parts[1:] for path in paths}
    depth, deepest = 2, max(map(len, parts.values()), default=0)
    while depth < deepest and len({own[-depth:] for own in parts.values()}) < len(parts):
        depth += 1
    return {path: "/".join(own[-depth:]) for path, own in parts.items()}


def short_path(path: str) -> str:
    """A picture's path for a remark."""
    return _shortened([path])[path] if os.path.isabs(path) else path


def seen_from(folder: Path, path: str) -> str:
    """The way from `folder` to an absolute `path`. Just its name if that leads through the root or the users' homes."""
    with suppress(ValueError):  # on another drive
        common, home = Path(os.path.commonpath([folder.resolve(), path])), Path(os.path.expanduser("~"))
        if common != common.parent and common not in home.parents:
            return Path(os.path.relpath(path, folder.resolve())).as_posix()
    return Path(path).name


def remember_models(run: Path, models: Sequence[str]) -> list[str]:
    """The models' names for a classifier in `run`. A folder's begins with `./`, and leads there from the run.

    A hidden file keeps where the folders are, for a run that is moved without them.
    """
    names = [f"./{seen_from(run, model)}" if os.path.isabs(model) else model for model in models]
    if names != list(models):
        write_text(run / _MODEL_FOLDERS, json.dumps(list(models)))
    return names


def find_models(run: Path, names: Sequence[str]) -> list[str]:
    """The reverse. A model's folder may have moved with the run, have stayed behind, or lie in or beside the run."""
    stayed = list(names)
    with suppress(OSError, ValueError):
        stayed = json.loads((run / _MODEL_FOLDERS).read_bytes())

    def find(name: str, then: str) -> str:
        if not (name.startswith("./") or os.path.isabs(name)):
            return name
        own = Path(then).name
        for folder in (run / name, run / then, run / own, run / ".." / own):
            if (folder / CONFIG).is_file():
                return str(folder.resolve())
        raise WeightsError(
            f'The classifier in {run} needs the model folder "{own}", which is not at {os.path.normpath(run / name)}. '
            "Put it there, or in the run's folder."
        )

    return list(map(find, names, stayed if len(stayed) == len(names) else names))
