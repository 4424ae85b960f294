"""What the commands that fill a folder share: claim a folder, compute the rows that it lacks, write results.

A command that writes to a folder again must be about the same DATA, or it would replace another job's results. So the
folder's hidden mark remembers where DATA was and some of its pictures, by which it is known again after a move.
"""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Generic

from vggzoo.data.columns import NO_OPTIONS, ListOptions
from vggzoo.data.files import Content, visible_entries
from vggzoo.data.images import PixelRange
from vggzoo.distributed import Ranks, joined
from vggzoo.errors import RunError
from vggzoo.files import exclusive, write_text
from vggzoo.runs.results import RESULTS, ComparisonResults, ExtractionResults, R, Record, open_run, write_results
from vggzoo.runs.rows import Filled, Item, Progress, RowFile, contents_by_file, fill

_PICTURES_KEPT = 64  # and one of each class's folder
_SHARE_AFTER_A_MOVE = 0.8
_SIDES = "data", "against"


def _ignore(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Work:
    root: Path
    data: Path | None
    """The list or folder that a rerun must be about. None for loose pictures."""
    paths: Sequence[str]
    """Of the `items`, from `root`."""
    items: Sequence[Item]
    files: Sequence[RowFile]
    """Each has a row for the items that all those before it could read."""
    strict: bool
    """Whether this DATA may skip no picture."""
    against: Path | None = None
    """What `data` is compared with. A rerun must be about that too."""


@dataclass
class Job(ABC, Generic[R]):
    """A command that turns pictures into rows, and those into results. It resumes, and runs under `torchrun`."""

    NAME: ClassVar[str]
    data: Any
    out: Path
    _: KW_ONLY
    strict: bool = False
    device: str = "auto"
    precision: str = "auto"
    command: str = ""
    """How the user asked for this, for the record."""
    pixel_range: PixelRange | None = None
    options: ListOptions = NO_OPTIONS
    overwrite: bool = False
    """Whether to replace the results for other DATA."""

    def run(
        self, progress: Progress = _ignore, report: Callable[[R], None] = _ignore, note: Callable[[str], None] = _ignore
    ) -> R | None:
        """Write the folder, and return the results, which only rank 0 has. `report` gets them while it is held."""
        self._note = note
        with joined() as ranks:
            work = self._prepare(ranks)
            if ranks.rank:
                for file in work.files:
                    list(ranks.share_out(file.compute, [], file.settings))
                return None
            with claimed(self.out, self.NAME):
                filled, skipped = self._fill(work, ranks, progress)
                common = {"command": self.command, "data": str(work.root.resolve()), "skipped": skipped}
                write_results(self.out, results := self._finish(filled, common))
                report(results)
                return results

    @abstractmethod
    def _prepare(self, ranks: Ranks) -> Work:
        """On every rank. Whatever can be wrong with the request is found here, before the long part."""

    def _begin(self) -> None:
        """Once the folder is known to be this job's, and before anything in it changes."""

    @abstractmethod
    def _finish(self, filled: list[Filled], common: Record) -> R:
        """`filled` is for each file, with the items' own numbers in `kept`. `common` are fields of the results."""

    def _fill(self, work: Work, ranks: Ranks, progress: Progress) -> tuple[list[Filled], list[Record]]:
        contents: Mapping[Path, Content] = contents_by_file(work.items)
        hashes = (item.sha256(contents).hex() for item in work.items)
        remember = self._continue(work, dict(zip(work.paths, hashes, strict=True)))
        self._begin()
        kept, filled, skipped = list(range(len(work.items))), list[Filled](), list[Record]()

        def count(done: int, total: int) -> None:
            """One count for all the files, which supposes that each one left has as much to do as this one."""
            before, left = sum(one.computed for one in filled), len(work.files) - len(filled)
            if total or left == 1:
                progress(before + done, before + left * total)

        for file in work.files:
            one = fill(file, [work.items[at] for at in kept], contents, ranks, self.strict or work.strict, count)
            if not filled:
                remember()
            skipped += ({"path": work.paths[kept[at]], "reason": reason} for at, reason in one.skipped.items())
            kept, contents = [kept[at] for at in one.kept], one.contents
            filled.append(replace(one, kept=kept))
        for picture in skipped:
            self._note("Skipped {path}: {reason}.".format(**picture))
        return filled, skipped

    def _continue(self, work: Work, hashes: dict[str, str]) -> Callable[[], None]:
        """Refuse other DATA, or else remember this. `hashes` are by each picture's path.

        Results that are to be overwritten keep their mark. Call what is returned once new rows have replaced them.
        """
        mark, sides = _mark(self.out, self.NAME), [side.resolve() for side in (work.data, work.against) if side]
        has_results = any(self.out.glob("[!.]*.*")) or any(self.out.glob("views/*.npy"))
        if has_results and not self.overwrite and (earlier := _earlier(mark)):
            before, kept = earlier
            if not (sides and all(_is_same(then, kept, now, hashes) for then, now in zip(before, sides, strict=True))):
                other = " against ".join(map(str, before))
                raise RunError(
                    f"{self.out} holds the results for other DATA, {other}. Choose another --out, or add --overwrite."
                )
            present = set(hashes.values())
            missing = [path for path in kept if path not in hashes and kept[path] not in present]
            for gone in _unmounted(work.root, missing):
                raise RunError(
                    f"{gone} had pictures when {self.out} was written, and has none now. If it is on another disk, "
                    "mount that. If they are meant to go, remove the folder too, or add --overwrite."
                )
        paths = list(hashes)
        by_folder = {PurePosixPath(path).parent.parts[:2]: path for path in paths}
        chosen = {path: hashes[path] for path in (*paths[:: -(-len(paths) // _PICTURES_KEPT)], *by_folder.values())}
        places = dict(zip(_SIDES, map(str, sides), strict=False))
        remember = partial(write_text, mark, json.dumps({**places, "pictures": chosen}) if sides else "")
        if has_results and self.overwrite:
            return remember
        remember()
        return _ignore


def default_folder(data: Path, settings: object) -> Path:
    """The same for the same job, so that it resumes, and different for another, so that nothing is overwritten."""
    data = data.resolve()
    return Path("runs", f"{data.stem[:60]}-{hashlib.sha256(ascii((str(data), settings)).encode()).hexdigest()[:6]}")


@contextmanager
def claimed(folder: Path, command: str) -> Iterator[None]:
    """Hold a folder that is new, empty, or an earlier run of this command."""
    mark = _mark(folder, command)
    if not os.path.exists(mark) and _command_of(folder) != command:  # noqa: PTH110 (pathlib raises on a bad path)
        require_free(folder, command)
    with exclusive(folder):
        mark.touch()
        yield


def require_free(folder: Path, command: str, patterns: Sequence[str] = ("[!.]*",)) -> None:
    """Refuse a folder in which files match the `patterns`."""
    is_folder = os.path.isdir(folder)  # noqa: PTH112
    if is_folder and (others := sorted(path.name for pattern in patterns for path in folder.glob(pattern))):
        raise RunError(
            f"{folder} holds files that `vggzoo {command}` did not write, such as {others[0]}. "
            "Choose a new or empty folder for --out."
        )


def _command_of(folder: Path) -> str | None:
    """As its results say, since a copy of a run may lack the hidden mark."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((folder / RESULTS).read_bytes())["run"]
    return None


def _mark(folder: Path, command: str) -> Path:
    return folder / f".vggzoo-{command}"


def _earlier(mark: Path) -> tuple[list[Path], dict[str, str]] | None:
    """The DATA, and the pictures remembered with their hashes. Without a mark, the visible files say what they can."""
    with suppress(OSError, ValueError):
        record = json.loads(mark.read_bytes())
        return [Path(record[side]) for side in _SIDES if side in record], record["pictures"]
    with suppress(RunError):
        run, paths = open_run(mark.parent), []
        with suppress(RunError):
            paths = [entry.path for entry in run.index]
        if isinstance(run.results, ComparisonResults):
            return [Path(run.results.data), Path(run.results.against)], dict.fromkeys(paths, "")
        if run.results.metrics or isinstance(run.results, ExtractionResults):
            return [Path(run.results.data)], dict.fromkeys(paths, "")
    return None


def _is_same(before: Path, kept: dict[str, str], data: Path, hashes: dict[str, str]) -> bool:
    if not any(kept.values()):  # `results.json` names the pictures' folder, even if a list was read
        places = (data, data.parent)[: 1 + data.is_file()]
        if before in places or (before.is_absolute() and before.exists()):
            return before in places
        ending = before.parts[-1:] if before.is_absolute() else before.parts
        is_named_so = any(place.parts[-len(ending) :] == ending for place in places)
        return is_named_so and not (kept and kept.keys().isdisjoint(hashes))
    unchanged = sum(hashes.get(path) == sha256 for path, sha256 in kept.items())
    is_another_list = data.is_file() and data.name != before.name
    if data == before:  # unless another data set has taken its place
        then, now = ({*one, *one.values(), *map(os.path.dirname, one)} - {""} for one in (kept, hashes))
        return not then.isdisjoint(now)
    return unchanged >= _SHARE_AFTER_A_MOVE * len(kept) and not is_another_list


def _unmounted(root: Path, missing: Sequence[str]) -> Iterator[Path]:
    """The folders of missing pictures that are still there, but empty or a link to nowhere."""
    for path in missing:
        nearest = next(filter(os.path.lexists, (root / path).parents))
        if not nearest.exists() or (nearest.is_dir() and not visible_entries(nearest)):
            yield nearest
