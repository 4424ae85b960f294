import resource
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vggzoo.errors import RunError
from vggzoo.runs.rows import RowStore, key_of

ROWS = np.random.default_rng(0).random((8, 5), np.float32)
KEYS = [key_of(index) for index in range(8)]


def complete(path, settings="a", finish=True, count=8):
    """Add the rows that are missing, and say how many those were."""
    with RowStore(path, 5, settings) as store:
        missing = [index for index in range(count) if KEYS[index] not in store]
        for index in missing:
            store.add(KEYS[index], ROWS[index])
        if finish:
            store.finish(KEYS[:count])
    return len(missing)


def test_rows_are_reused_under_the_same_terms_only(tmp_path):
    path = tmp_path / "rows.npy"
    assert [complete(path, count=5), complete(path), complete(path), complete(path, "b")] == [5, 3, 0, 8]
    np.testing.assert_array_equal(np.load(path, mmap_mode="r"), ROWS)
    assert not list(tmp_path.glob("*.journal"))


def test_an_unfinished_run_leaves_the_finished_one_whole(tmp_path):
    path = tmp_path / "rows.npy"
    complete(path, count=3)
    complete(path, "b", finish=False)
    np.testing.assert_array_equal(np.load(path), ROWS[:3])
    assert (complete(path, count=3), complete(path, "b")) == (0, 0)


@given(victim=st.integers(0, 2), place=st.integers(0, 400), cut=st.booleans())
def test_no_damage_to_any_file_gives_a_wrong_row(tmp_path_factory, victim, place, cut):
    path = tmp_path_factory.mktemp("damaged") / "rows.npy"
    complete(path, count=4)
    complete(path, count=7, finish=False)
    file = sorted(path.parent.iterdir())[victim]
    data = bytearray(file.read_bytes())
    data[place % len(data)] ^= 0x40
    file.write_bytes(data[: place % len(data)] if cut else data)
    complete(path)
    np.testing.assert_array_equal(np.load(path), ROWS)


@pytest.mark.parametrize(("room", "kept"), [(150, 6), (260, 8)], ids=["in the journal", "in the final file"])
def test_a_full_disk_loses_nothing_and_says_so(tmp_path, room, kept):
    path = tmp_path / "rows.npy"
    complete(path, count=3)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(RunError, match="Cannot write"):
            complete(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    np.testing.assert_array_equal(np.load(path), ROWS[:3])
    assert complete(path) == 8 - kept
