"""Which pictures of two folders are partners."""

import pytest

from vggzoo.data.pairs import pair_up
from vggzoo.errors import DataError


def folder(root, names):
    root.mkdir(exist_ok=True)
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize(
    ("in_a", "in_b", "pairs", "unpaired"),
    [
        ("1.png 1.5.png x/1.png", "1.jpg 1.5.tif x/1.webp", "1.5.png=1.5.tif 1.png=1.jpg x/1.png=x/1.webp", ""),
        ("Set/IMG.PNG \u00e9.png", "set/img.jpg e\u0301.png", "\u00e9.png=e\u0301.png Set/IMG.PNG=set/img.jpg", ""),
        ("1.png ._1.png .cache/1.png log.txt scores.csv", "1.png Thumbs.db", "1.png=1.png", ""),
        ("1.png 2.png x/3.png", "1.png 3.png", "1.png=1.png", "A:2.png A:x/3.png B:3.png"),
        ("1.png a.jpg a.png", "1.png a.png", "1.png=1.png", "A:a.jpg A:a.png B:a.png"),
        ("a.jpg a.png", "a.png a.jpg", "a.jpg=a.jpg a.png=a.png", ""),
        ("A.png a.jpg", "A.tif a.bmp", "A.png=A.tif a.jpg=a.bmp", ""),
    ],
    ids=["extensions", "case and accents", "strays", "one side only", "ambiguous", "both twice", "case tells apart"],
)
def test_names_pair_up(tmp_path, in_a, in_b, pairs, unpaired):
    pairing = pair_up(folder(tmp_path / "a", in_a), folder(tmp_path / "b", in_b))
    assert list(map("=".join, pairing.pairs)) == pairs.split()
    assert [f"A:{a}" if a else f"B:{b}" for a, b, _ in pairing.unpaired] == unpaired.split()


def test_a_folder_inside_the_other_is_no_part_of_it(tmp_path):
    folder(tmp_path, "1.png gt/1.jpg")
    pairing = pair_up(tmp_path, tmp_path / "gt")
    assert (pairing.pairs, pairing.unpaired) == ([("1.png", "1.jpg")], [])


@pytest.mark.parametrize(
    ("in_a", "b", "message"),
    [
        ("1_x4.png 2_x4.png", "b", r'a has "1_x4.png", "2_x4.png", and .*b has "1.png", "2.png"\. Give partners'),
        ("1.jpg 1.png", "b", r'a has several of one name: "1.jpg", "1.png"'),
        ("notes.txt", "b", r"no pictures in .*a\."),
        ("1.png", "b/1.png", r"a is a folder, and .*1.png is not"),
        ("1.png", "c", r"Cannot open .*c"),
    ],
)
def test_where_nothing_pairs_the_cause_is_named(tmp_path, in_a, b, message):
    folder(tmp_path / "b", "1.png 2.png")
    with pytest.raises(DataError, match=message):
        pair_up(folder(tmp_path / "a", in_a), tmp_path / b)
