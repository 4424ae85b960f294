import pytest
from huggingface_hub import constants

from tests.stand_in_hub import StandInHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in Hub with an empty cache, in force here and in the processes that the test starts."""
    with StandInHub(tmp_path / "hub") as stand_in:
        for name, value in stand_in.environment.items():
            monkeypatch.setenv(name, value)
        # The client read its environment when it was imported.
        monkeypatch.setattr(constants, "ENDPOINT", stand_in.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", stand_in.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", stand_in.environment["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(stand_in.home / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield stand_in
