import pytest

from tests.pictures import THREE, class_folders


@pytest.fixture
def photos(tmp_path):
    return class_folders(tmp_path / "photos", THREE)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def extract(vggzoo_cli, narrow_model, out):
    def run(data, *flags, status=0, model=narrow_model):
        outcome = vggzoo_cli("extract", data, "--out", out, "--model", model, "--scales", 64, *flags)
        assert outcome.status == status, outcome.err
        return outcome

    return run
