import pytest

from tests.stand_in_hub import StandInHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in Hub, with an empty cache."""
    with StandInHub(tmp_path / "hub") as stand_in:
        stand_in.take_over(monkeypatch)
        yield stand_in
