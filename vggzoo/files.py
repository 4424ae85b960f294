"""Writing into a run's folder so that a kill, a full disk or a second process loses nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vggzoo.errors import RunError

_SCRATCH = ".vggzoo-tmp"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` in one step, and only if the writing succeeds.

    It lies in a hidden folder, along with any temporary file that a library makes beside it. If a kill leaves that
    folder behind, the next `replacing` of `path` removes it, and so does the next `exclusive`.
    """
    scratch = path.with_name(f".{path.name}{_SCRATCH}")
    draft = scratch / path.name
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(exist_ok=True)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file)
        draft.replace(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}. What was there is unchanged.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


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
