import pytest

from tests.training.scenes import paint, pictures_in
from vggzoo.training.pictures import measure_colours


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return pictures_in(paint(tmp_path_factory.mktemp("tints")))


@pytest.fixture(scope="session")
def colours(pictures):
    return measure_colours(pictures)
