"""Files from the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError

from vggzoo.errors import WeightsError


def fetch(hub: str, filename: str = "model.safetensors", cache_dir: str | Path | None = None) -> Path:
    """A file of `owner/repo[@revision]`, from the cache if it is there and downloaded if not."""
    repo, _, pinned = hub.partition("@")
    revision = pinned or None
    if isinstance(cached := try_to_load_from_cache(repo, filename, cache_dir, revision), str):
        return Path(cached)
    try:
        # The download would retry a dead connection for half a minute; this asks once.
        get_hf_file_metadata(hf_hub_url(repo, filename, revision=revision))
        return Path(hf_hub_download(repo, filename, revision=revision, cache_dir=cache_dir))
    except HfHubHTTPError as error:
        raise WeightsError(
            f"The Hub answered {error.response.status_code} for {filename} in {repo}. "
            "Check the name, and run `hf auth login` if the repository is private."
        ) from error
    except Exception as error:  # the Hub's HTTP library, and so its exceptions, differ between its versions
        raise WeightsError(
            f"Cannot download {repo} from {constants.ENDPOINT}, and it is not in the cache ({error}). "
            "Connect to the network once, or point HF_HOME at a cache that holds it."
        ) from error
