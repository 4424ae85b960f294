"""Only the convolutions of a safetensors file on the Hub, by range requests: 59 MB of net D's 553.

They are kept in the snapshot of their commit, where the whole file would be, under a name that no loader takes for it.
So they travel with the Hub's cache, and `hf cache` counts and deletes them.
"""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm

from vggzoo.errors import RunError
from vggzoo.files import write_text
from vggzoo.weights.hub import TRUNK_SUFFIX, WEIGHT_FILES, Remote, downloading, find, patiently

_LENGTH = 8  # bytes, which give the length of the header that follows them
_METADATA = "__metadata__"
_PASSING_FAULTS = 408, 500, 502, 503, 504  # `patiently` sees to 429


class _WholeOnly(Exception):
    """The server or the file does not allow a part to be taken."""


def fetch_trunk(hub: str, filename: str | None = None, cache_dir: str | Path | None = None) -> Path:
    """As `fetch_weights`, but the file may hold the convolutions alone. `read_state(file, trunk=True)` reads it."""
    names = [filename] if filename else WEIGHT_FILES
    found = find(hub, names, cache_dir, substitutes=[name + TRUNK_SUFFIX for name in names])
    if isinstance(found, Path):
        return found
    with downloading(found), suppress(_WholeOnly):
        return _cached_trunk(found)
    return found.download()


def _cached_trunk(remote: Remote) -> Path:
    commit, etag = remote.metadata.commit_hash, remote.metadata.etag
    if not (commit and etag and remote.name.endswith(".safetensors")):
        raise _WholeOnly
    folder = remote.cache / repo_folder_name(repo_id=remote.repo, repo_type="model")
    whole = folder / "snapshots" / commit / remote.name
    if whole.exists() or (folder / "blobs" / etag).exists():  # the second if another commit has the same file
        raise _WholeOnly
    file = whole.with_name(whole.name + TRUNK_SUFFIX)
    lock = remote.cache / ".locks" / folder.name / f"{commit}{TRUNK_SUFFIX}.lock"
    if not file.exists():
        lock.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if not file.exists():
                _download(remote, file)
    # The ref tells an offline machine which commit is meant. A cache that cannot be written is still of use.
    ref = folder / "refs" / (remote.revision or "main")
    with suppress(OSError, RunError):
        if remote.revision != commit and not (ref.exists() and ref.read_text() == commit):
            ref.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(lock):
                write_text(ref, commit)
    return file


def _download(remote: Remote, file: Path) -> None:
    from vggzoo.weights.tensors import TRUNK, is_divisible, save_trunk

    read = partial(_read_range, remote)
    start = _LENGTH + int.from_bytes(read(0, _LENGTH), "little")
    try:
        header = json.loads(read(_LENGTH, start))
        metadata = header.pop(_METADATA, None) or {}
        is_complete = start + max(entry["data_offsets"][1] for entry in header.values()) == remote.metadata.size
        layout, spans = _packed({name: entry for name, entry in header.items() if name.startswith(TRUNK)})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _WholeOnly from error  # whoever reads the whole file says what is wrong with it
    if not (is_complete and layout and is_divisible(metadata)):
        raise _WholeOnly
    text = json.dumps(layout).encode()
    total = sum(end - begin for begin, end in spans)
    with tqdm(desc=file.name, total=total, unit="B", unit_scale=True, disable=None) as progress:
        data = (read(start + begin, start + end, progress) for begin, end in spans)
        content = b"".join([len(text).to_bytes(_LENGTH, "little"), text, *data])
    file.parent.mkdir(parents=True, exist_ok=True)
    save_trunk(file, content, metadata)


def _packed(entries: dict[str, Any]) -> tuple[dict[str, Any], list[list[int]]]:
    """A header for these tensors laid end to end, and the spans of the old data that they come from."""
    layout, size = {}, 0
    spans: list[list[int]] = []
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = entry["data_offsets"]
        layout[name] = entry | {"data_offsets": [size, size := size + end - begin]}
        if spans and spans[-1][1] == begin:
            spans[-1][1] = end
        else:
            spans.append([begin, end])
    return layout, spans


def _read_range(remote: Remote, start: int, stop: int, progress: tqdm | None = None) -> bytes:
    if not start < stop <= (remote.metadata.size or 0):
        raise _WholeOnly
    # By commit, so that a push between two requests cannot mix two files.
    url, span = hf_hub_url(remote.repo, remote.name, revision=remote.metadata.commit_hash), f"{start}-{stop - 1}"
    headers = build_hf_headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}

    def request() -> bytes:
        with http_stream_backoff(
            "GET",
            url,
            headers=headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_status_codes=_PASSING_FAULTS,
        ) as response:
            hf_raise_for_status(response)
            if not response.headers.get("Content-Range", "").startswith(f"bytes {span}/"):
                raise _WholeOnly
            chunks = []
            for chunk in response.iter_bytes():
                chunks.append(chunk)
                if progress is not None:
                    progress.update(len(chunk))
        return b"".join(chunks)

    if len(content := patiently(request)) != stop - start:
        raise OSError(f"{len(content):,} of {stop - start:,} bytes arrived")
    return content
