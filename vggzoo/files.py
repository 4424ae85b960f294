"""Writing into a run's folder so that a kill, a full disk or a second process loses nothing."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from vggzoo.errors import RunError

_SCRATCH = ".vggzoo-tmp"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` in one step, and only if the writing succeeds.

    It lies in a hidden folder, along with any temporary file that a library makes beside it. If a kill leaves that
    folder behind, the next `replacing` of `path` removes it, and so does the next `exclusive`.
    """
    scratch = path.with_name(f".{path.name}{_SCRATCH}")
    temporary = scratch / path.name
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(exist_ok=True)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file)
        temporary.replace(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}. What was there is unchanged.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Create `folder` and hold it against other processes. The hold ends with the process, however that ends."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise RunError(f"Another process is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise RunError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    try:
        for scratch in folder.glob(f".*{_SCRATCH}"):
            shutil.rmtree(scratch, ignore_errors=True)
        yield
    finally:
        lock.release()


def cache_folder() -> Path | None:
    """Where things that can be made again are kept: VGGZOO_CACHE, unless that is "off", or else the usual place."""
    folder = os.environ.get("VGGZOO_CACHE") or user_cache_dir("vggzoo", appauthor=False)
    return None if folder == "off" else Path(os.path.expanduser(folder))  # noqa: PTH111 (pathlib raises without a home)


def write_lines(path: Path, records: Iterable[object], dependents: Iterable[Path] = ()) -> None:
    """A JSON object a line. If that changes the file, its `dependents` are removed first."""
    with replacing(path) as temporary:
        with temporary.open("w", encoding="ascii") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        for dependent in () if path.exists() and filecmp.cmp(temporary, path, shallow=False) else dependents:
            dependent.unlink(missing_ok=True)
