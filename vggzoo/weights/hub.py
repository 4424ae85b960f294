"""Files from the Hugging Face Hub, from its cache when the Hub cannot be reached, or in a folder laid out alike."""

import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import TypeVar

from huggingface_hub import (
    HfFileMetadata,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers

from vggzoo.errors import SettingError, WeightsError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
WEIGHT_FILES = (WEIGHTS, "pytorch_model.bin")
TRUNK_SUFFIX = ".trunk"
"""Follows a safetensors file's name in that of its convolutions, which are a safetensors file too."""

T = TypeVar("T")

_PATIENCE = 330  # seconds in all; the Hub counts requests in windows of five minutes
_ATTEMPTS = 6


@dataclass(frozen=True)
class Remote:
    """A file that the Hub has just said it has."""

    repo: str
    name: str
    revision: str | None
    metadata: HfFileMetadata
    cache: Path

    def download(self) -> Path:
        request = partial(hf_hub_download, self.repo, self.name, revision=self.revision, cache_dir=self.cache)
        with downloading(self):
            return Path(patiently(request))


def fetch_weights(hub: str, filename: str | None = None, cache_dir: str | Path | None = None) -> Path:
    return fetch(hub, *([filename] if filename else WEIGHT_FILES), cache_dir=cache_dir)


def fetch(hub: str, *filenames: str, cache_dir: str | Path | None = None) -> Path:
    """The first of `filenames` that `owner/repo[@revision]` has. A cached file of a pinned commit needs no network."""
    found = find(hub, filenames, cache_dir)
    return found if isinstance(found, Path) else found.download()


def find(
    hub: str, filenames: Sequence[str], cache_dir: str | Path | None, substitutes: Sequence[str] = ()
) -> Path | Remote:
    """The file in the cache, if the Hub need not or cannot be asked. There, one of the `substitutes` will do too."""
    repo, _, revision = hub.partition("@")
    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()

    def first_cached(*names: str) -> Path | None:
        looked_up = (try_to_load_from_cache(repo, name, cache, revision or None) for name in names)
        return next((Path(path) for path in looked_up if isinstance(path, str)), None)

    with explained(repo, "download"):
        cached, trunk = first_cached(*filenames, *substitutes), first_cached(*(one + TRUNK_SUFFIX for one in filenames))
    with explained(repo, "download", has_trunk=bool(trunk)):
        if cached and re.fullmatch("[0-9a-f]{40}", revision):
            return cached
        for name in filenames:
            # The download would retry a dead connection for half a minute; this asks once.
            ask = partial(get_hf_file_metadata, hf_hub_url(repo, name, revision=revision or None))
            try:
                metadata = ask() if cached else patiently(ask)
            except EntryNotFoundError:
                continue
            except Exception:  # the Hub's HTTP library, and so its exceptions, differ between its versions
                if cached:
                    return cached
                raise
            return Remote(repo, name, revision or None, metadata, cache)
    raise WeightsError(f"{hub} on the Hub has no {filenames[0]}. Name a repository that holds a timm model.")


def patiently(request: Callable[[], T]) -> T:
    """`request()`, repeated after the wait that the Hub asks for when it answers 429, unless that is too long."""
    waited = 0.0
    for attempt in range(_ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            refusal = refusal_in(error)
            if not refusal or refusal.response.status_code != 429:
                raise
            wait = _wait_asked(refusal.response.headers) or 2**attempt
            if (waited := waited + wait) > _PATIENCE:
                raise
        warnings.warn(f"The Hub is limiting the rate of requests. Waiting {wait:.0f} s.", stacklevel=1)
        time.sleep(wait)
    return request()


def refusal_in(error: BaseException | None) -> HfHubHTTPError | None:
    """The Hub's answer behind an error, if it gave one. Its client wraps some in errors of other kinds."""
    return error if error is None or isinstance(error, HfHubHTTPError) else refusal_in(error.__cause__)


@contextmanager
def explained(repo: str, action: str, has_trunk: bool = False) -> Iterator[None]:
    """Turn what the Hub's client raises, while it tries to "download" or "upload" `repo`, into a short message."""
    try:
        yield
    except WeightsError:
        raise
    except HFValidationError as error:
        raise misnamed(repo) from error
    except RevisionNotFoundError as error:
        raise WeightsError(f"{repo} on the Hub has no such revision. Check what follows the @.") from error
    except Exception as error:
        if refusal := refusal_in(error):
            status, why = refusal.response.status_code, _why(refusal, action)
            raise WeightsError(f"Cannot {action} {repo}: the Hub answered {status}. {why}") from error
        cause = "HF_HUB_OFFLINE is set" if isinstance(error, OfflineModeIsEnabled) else first_line(error)
        lack = (
            "Only its convolutions are cached, and this needs the whole net"
            if has_trunk
            else "It is not in the cache either"
        )
        cache = f"{lack}. Connect once, or point HF_HOME at a cache that holds it."
        raise WeightsError(
            f"Cannot reach {constants.ENDPOINT} to {action} {repo} ({cause}). "
            + (cache if action == "download" else "Check the network, and try again.")
        ) from error


@contextmanager
def downloading(remote: Remote) -> Iterator[None]:
    """As `explained`, once the Hub has answered."""
    with explained(remote.repo, "download"):
        try:
            yield
        except Exception as error:
            if refusal_in(error):
                raise
            raise WeightsError(
                f"The download of {remote.name} from {remote.repo} did not finish ({first_line(error)}). "
                f"Check the network and the free space in {remote.cache}, and try again."
            ) from error


def misnamed(repo: str) -> SettingError:
    return SettingError(f'"{repo}" is not the name of a Hub repository. It takes the form owner/repo.')


def in_cache(file: Path) -> bool:
    return file.is_relative_to(constants.HF_HUB_CACHE)


def damaged(file: Path, error: Exception) -> WeightsError:
    """The error for an unreadable weights file. In the cache the file is a link, and deleting that would not help."""
    return WeightsError(
        f"{file.resolve()} is cut short or damaged ({error}). Delete it, and download or copy it again."
    )


def first_line(error: Exception) -> str:
    """Enough of a library's long message to tell what happened."""
    return shorten(str(error).partition("\n")[0], 160, placeholder=" ...").rstrip(".") or type(error).__name__


def _wait_asked(headers: Mapping[str, str]) -> float:
    """In seconds, or 0 if the Hub does not say."""
    after = headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        return int(after) if after.isdecimal() else max(0, parsedate_to_datetime(after).timestamp() - time.time())
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit else 0


def _why(refusal: HfHubHTTPError, action: str) -> str:
    status = refusal.response.status_code
    said = shorten(refusal.server_message or "", 200, placeholder=" ...").rstrip(".")
    said = f'It says: "{said}". ' if said else ""
    if isinstance(refusal, GatedRepoError):
        return "The repository is gated. Ask for access on its page, and run `hf auth login` as the one who has it."
    if status in (401, 404):
        return "Check the name, and run `hf auth login` if it needs your token."
    if status == 403:
        return f"{said}Check that your account and your token may {'write to' if action == 'upload' else 'read'} it."
    if status == 429:
        wait = _wait_asked(refusal.response.headers)
        return f"It is limiting the rate of requests. {said}Try again {f'in {wait:.0f} s' if wait else 'later'}."
    return said + ("Try again later." if status >= 500 else "It will not take the request as it is.")
