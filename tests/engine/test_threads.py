"""No thread outlives its call, whatever goes wrong, and none is waited for by the garbage collector."""

import gc
import threading

import numpy as np
import pytest
from narrow_nets import seeded

from tests import plain
from vggzoo import Extractor
from vggzoo.data.images import UnreadableImage
from vggzoo.engine.build import build_engine
from vggzoo.errors import SettingError, WeightsError
from vggzoo.evaluation.fusion import Fusion
from vggzoo.parallel import workers
from vggzoo.weights.folder import save_folder

PICTURE = plain.noise(32, 40)


@pytest.fixture
def threads():
    """Those alive at the start. The collector is off, so that it hides no leak."""
    gc.collect()
    gc.disable()
    yield set(threading.enumerate())
    gc.enable()


@pytest.mark.parametrize("nets", [1, 2])
def test_a_server_that_catches_bad_uploads_keeps_its_threads(narrow_model, tmp_path, threads, nets):
    (bad := tmp_path / "upload.jpg").write_text("no picture")
    extractor, errors = Extractor([narrow_model] * nets, scales=(32,)), []
    expected = extractor.transform([PICTURE])
    for call in range(50):
        try:
            np.testing.assert_array_equal(
                extractor.transform([bad, PICTURE] if call % 10 == 9 else [PICTURE]), expected
            )
        except UnreadableImage as error:
            errors.append(error)
        assert set(threading.enumerate()) <= threads
    assert len(errors) == 5


def test_a_net_that_fails_ends_the_threads_of_those_beside_it(narrow_model, tmp_path, threads):
    model = seeded("vgg_narrow_d")
    model.pre_logits.fc2.bias.data[:] = np.inf
    save_folder(model, tmp_path, origin="Mine", licence="mit")
    names = [str(narrow_model), str(tmp_path)]
    for call in Extractor(names, scales=(32,)).transform, Fusion(names, scales=(32,)):
        with pytest.raises(WeightsError, match="not finite") as kept:
            list(call([PICTURE] * 3))
        assert kept and set(threading.enumerate()) <= threads


def test_a_refused_view_ends_the_readers(threads):
    engine = build_engine(seeded("vgg_narrow_a"), "relu7", "cpu", "fp32")
    with pytest.raises(SettingError, match="at least 32") as kept:
        list(engine.run([PICTURE, PICTURE[1:], PICTURE], lambda view: [view], flip=False))
    assert kept and set(threading.enumerate()) <= threads


def test_the_collector_ends_an_abandoned_streams_threads_without_waiting_for_them(threads):
    started, collected, seen = threading.Event(), threading.Event(), []

    def work():
        started.set()
        seen.append(collected.wait(10))  # as if it needed a lock that the collecting thread holds

    def stream():
        with workers(1) as pool:
            pool.submit(work)
            yield

    cycle = [stream()]
    cycle.append(cycle)
    next(cycle[0])
    started.wait()
    [worker] = set(threading.enumerate()) - threads
    del cycle
    gc.collect()
    collected.set()
    worker.join(10)
    assert (seen, worker.is_alive()) == ([True], False)
