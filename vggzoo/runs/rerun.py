"""A command that writes to a folder again must be about the same DATA, or it would replace another job's results.

The folder's hidden mark remembers where DATA was and some of its pictures, by which it is known again after a move.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from vggzoo.data.walk import visible_entries
from vggzoo.errors import RunError
from vggzoo.files import write_text
from vggzoo.runs.contents import Content
from vggzoo.runs.folder import mark_of, read_results

_PICTURES_KEPT = 64  # and one of each class's folder
_SHARE_AFTER_A_MOVE = 0.8


def continue_run(
    folder: Path, command: str, data: Path | None, root: Path, pictures: dict[str, Content], overwrite: bool
) -> None:
    """Refuse, or else remember this DATA. `pictures` lie under `root`, and `data` is their list or folder, if any."""
    hashes = {path: content.sha256.hex() for path, content in pictures.items()}
    place = data and str(data.resolve())
    has_results = any(folder.glob("[!.]*.*")) or any(folder.glob("views/*.npy"))
    if has_results and not overwrite and (earlier := _earlier(folder, command)):
        before, kept = earlier
        if not (data and _is_same(before, kept, data.resolve(), hashes)):
            raise RunError(
                f"{folder} holds the results for other DATA, {before}. Choose another --out, or add --overwrite."
            )
        present = set(hashes.values())
        for gone in _unmounted(root, [path for path in kept if path not in hashes and kept[path] not in present]):
            raise RunError(
                f"{gone} had pictures when {folder} was written, and has none now. If it is on another disk, mount "
                "that. If they are meant to go, remove the folder too, or add --overwrite."
            )
    paths = list(hashes)
    by_folder = {PurePosixPath(path).parent.parts[:2]: path for path in paths}
    chosen = [*paths[:: -(-len(paths) // _PICTURES_KEPT)], *by_folder.values()]
    record = {"data": place, "pictures": {path: hashes[path] for path in chosen}}
    write_text(mark_of(folder, command), json.dumps(record) if data else "")


def _earlier(folder: Path, command: str) -> tuple[Path, dict[str, str]] | None:
    """The DATA, and the pictures remembered with their hashes. Without a mark, the visible files say what they can."""
    with suppress(OSError, ValueError):
        record = json.loads(mark_of(folder, command).read_bytes())
        return Path(record["data"]), record["pictures"]
    results = read_results(folder)
    if not results.get("data") or (command == "localise" and not results.get("metrics")):
        return None
    paths = []
    with suppress(OSError, ValueError):
        paths = [json.loads(line)["path"] for line in (folder / "index.jsonl").read_bytes().splitlines()]
    return Path(results["data"]), dict.fromkeys(paths, "")


def _is_same(before: Path, kept: dict[str, str], data: Path, hashes: dict[str, str]) -> bool:
    if not any(kept.values()):  # `results.json` names the pictures' folder, even if a list was read
        folders = (data, data.parent)[: 1 + data.is_file()]
        if before in folders or (before.is_absolute() and before.exists()):
            return before in folders
        return before.name in [folder.name for folder in folders] and not (kept and kept.keys().isdisjoint(hashes))
    unchanged = sum(hashes.get(path) == sha256 for path, sha256 in kept.items())
    is_another_list = data.is_file() and data.name != before.name
    return data == before or (unchanged >= _SHARE_AFTER_A_MOVE * len(kept) and not is_another_list)


def _unmounted(root: Path, missing: Sequence[str]) -> Iterator[Path]:
    """The folders of missing pictures that are still there, but empty or a link to nowhere."""
    for path in missing:
        nearest = next(filter(os.path.lexists, (root / path).parents))
        if not nearest.exists() or (nearest.is_dir() and not visible_entries(nearest)):
            yield nearest
