import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.pictures import RED_FOR_BLUE, STORE, check_damaged_copies, difference, save, scene
from vggzoo.data.images import UnreadableImage, read_image, upright_size

SCENE = scene()
DEEP = SCENE * np.uint16(257)
PLANES = DEEP.transpose(2, 0, 1)
FIRST = read_image(SCENE[..., 0])
BAND = scene(seed=2)[..., :1]
GEOTIFF = {"metadata": None, "software": False, "extratags": [(34735, "H", 4, (1, 1, 0, 0))]}


@pytest.fixture
def write(tmp_path):
    def write(samples, photometric="minisblack", **options):
        tifffile.imwrite(tmp_path / "a.tif", samples, photometric=photometric, **options)
        return tmp_path / "a.tif"

    return write


@pytest.mark.parametrize(
    "options", [{}, {"byteorder": ">", "bigtiff": True}, {"compression": "lzw", "predictor": True}]
)
@pytest.mark.parametrize("samples", [SCENE, DEEP, np.float16(SCENE), SCENE / np.float32(255), SCENE / 255], ids="abcde")
def test_colour_of_any_type_planar_or_not(write, samples, options):
    assert difference(read_image(write(samples, "rgb", **options)), SCENE) == 0
    assert difference(read_image(write(samples.transpose(2, 0, 1), "rgb", planarconfig=2, **options)), SCENE) == 0


@pytest.mark.parametrize("compression", ["zlib", "zstd", "packbits", "lzma", "lerc", "png"])
@pytest.mark.parametrize("samples", [SCENE, DEEP], ids="ab")
def test_compressed_tiles(write, samples, compression):
    assert difference(read_image(write(samples, "rgb", compression=compression, tile=(16, 32))), SCENE) == 0


@pytest.mark.parametrize("orientation", STORE)
def test_a_deep_picture_is_set_upright_and_its_profile_applied(write, orientation):
    tags = {"extratags": [(274, "H", 1, orientation)], "iccprofile": RED_FOR_BLUE}
    path = write(STORE[orientation](DEEP[..., ::-1]), "rgb", **tags)
    assert difference(read_image(path), SCENE) <= 0.1
    assert difference(read_image(path, as_stored=True), SCENE[..., ::-1]) == 0
    assert upright_size(path) == (48, 32)


def test_deep_planar_inks(write):
    inks = np.concatenate([65535 - PLANES, 0 * PLANES[:1]])
    assert difference(read_image(write(inks, "separated", planarconfig=2)), SCENE) == 0


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "rgb"},  # tagged as alpha by default
        {"photometric": "rgb", **GEOTIFF},
        {"photometric": "rgb", "extrasamples": ["unspecified"]},
        {"planarconfig": "contig", **GEOTIFF},
    ],
)
def test_a_fourth_band_that_is_no_alpha_is_left_out(write, scale, options):
    assert difference(read_image(write(np.dstack([SCENE, BAND]) * scale, **options)), SCENE) == 0


def test_a_fourth_band_without_a_tag_is_left_out(tmp_path):
    path = save(tmp_path / "a.tif", np.dstack([SCENE, BAND]))
    path.write_bytes(path.read_bytes().replace(b"\x52\x01\x03\x00", b"\xe8\xfd\x03\x00", 1))  # renames ExtraSamples
    assert difference(read_image(path), SCENE) == 0


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
@pytest.mark.parametrize("meaning", ["unassalpha", "assocalpha"])
def test_true_alpha_lies_over_white(write, scale, meaning):
    alpha = np.full_like(BAND, 255)
    alpha[:9], alpha[9:12] = 0, 128
    colours = np.uint8((SCENE * (alpha / 255)).round()) if meaning == "assocalpha" else SCENE
    path = write(np.dstack([colours, alpha]) * scale, "rgb", extrasamples=[meaning])
    assert np.abs(read_image(path) - (SCENE * (alpha / 255) + (255 - alpha))).max() < 1.5


@pytest.mark.parametrize("planes", [PLANES, SCENE.transpose(2, 0, 1)], ids=["16", "8"])
@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "metadata": {"axes": "CYX"}},
        {"ome": True, "metadata": {"axes": "CYX"}, "compression": "zlib"},
        {},
        {"metadata": None},
        {"planarconfig": "separate"},
    ],
)
def test_three_channels_are_red_green_and_blue(write, planes, options):
    assert difference(read_image(write(planes, **options)), SCENE) == 0


def test_three_pages_written_one_by_one(write):
    for plane in PLANES:
        path = write(plane, append=True)
    assert difference(read_image(path), SCENE) == 0


def test_two_channels_are_red_and_green(write):
    assert difference(read_image(write(PLANES[:2], imagej=True)), SCENE * [1, 1, 0]) == 0


@pytest.mark.parametrize(("axes", "options"), [("TCYX", {"imagej": True}), ("CTYX", {"ome": True})])
def test_a_time_series_gives_its_first_frame(write, axes, options):
    frames = np.stack([PLANES, 0 * PLANES], axes.index("T"))
    assert difference(read_image(write(frames, metadata={"axes": axes}, **options)), SCENE) == 0
    assert difference(read_image(write(PLANES, metadata={"axes": "TYX"}, **options)), FIRST) == 0


@pytest.mark.parametrize(
    ("pages", "mode", "tags"), [(2, "L", {}), (5, "L", {}), (3, "L", {297: (0, 3)}), (3, "L", {254: 2}), (3, "1", {})]
)
def test_a_document_gives_its_first_page(tmp_path, pages, mode, tags):
    first, *others = (Image.fromarray(scene(seed=seed)).convert(mode) for seed in range(pages))
    path = save(tmp_path / "a.tif", first, save_all=True, append_images=others, tiffinfo=tags)
    assert difference(read_image(path), first.convert("RGB")) == 0


def test_the_smaller_levels_of_a_pyramid_are_no_channels(write):
    for step in (1, 2, 4):
        path = write(PLANES[0, ::step, ::step], append=True, metadata=None)
    assert difference(read_image(path), FIRST) == 0


@pytest.mark.parametrize(
    ("samples", "options", "reason"),
    [
        (DEEP[..., [0] * 13], {"planarconfig": "contig"}, "13 bands.*save the one or three"),
        (PLANES[[0] * 5], {"imagej": True}, "5 channels.*save the one or three"),
        (PLANES, {"imagej": True, "metadata": {"axes": "ZYX"}}, "stack of 3 planes; save a projection"),
        (np.stack([PLANES] * 4), {"ome": True, "metadata": {"axes": "ZCYX"}}, "stack of 4 planes"),
        (PLANES[[0] * 7], {"metadata": None}, "stack of 7 planes"),
        (np.uint8(PLANES[[0] * 7]), {}, "stack of 7 planes"),
        (PLANES[0] * 1j, {}, "complex"),
    ],
)
def test_what_is_no_one_picture_is_refused_with_the_fix(write, samples, options, reason):
    with pytest.raises(UnreadableImage, match=reason):
        read_image(write(samples, **options))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"imagej": True}, {"compression": "lzw"}])
def test_a_damaged_stack_gives_a_picture_or_our_error(write, options):
    path = write(PLANES, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableImage, match="damaged"):
        read_image(path)
    check_damaged_copies(write(PLANES, **options))
