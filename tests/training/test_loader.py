import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import crop, resize

from vggzoo.data.datasets import Sample
from vggzoo.training.loader import Loader, Request
from vggzoo.training.pictures import Pictures

SIZES = [(512, 384), (384, 512), (512, 512), (96, 64), (1024, 768), (256, 256)]
PLACES = [(0, 0), (0.999999, 0.999999), (0.3, 0.7)]


@pytest.mark.parametrize("resize_on_device", [False, True])
def test_crops_are_those_of_rescaling_the_whole_picture(tmp_path, resize_on_device):
    random = np.random.default_rng(0)
    for index, (width, height) in enumerate(SIZES):
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(tmp_path / f"{index}.bmp")
    (tmp_path / "broken.jpg").write_bytes(b"not a picture")
    rows = [(Sample(f"{i}.bmp", "ab"[i % 2]), side, at) for i in range(6) for side in (256, 384) for at in PLACES]
    rows.insert(20, (Sample("broken.jpg", "a"), 256, (0, 0)))
    samples, sides, places = zip(*rows, strict=True)
    request = Request(list(samples), np.array(sides), np.array(places), np.zeros(37, bool), np.zeros((37, 3)))

    pictures = Pictures(tmp_path, ("a", "b"), samples, (), held_out=False)
    with Loader(pictures, torch.device("cpu"), 1, resize_on_device) as loader:
        first, *_, batch = loader.batches([request] * 3)  # more than the ring holds

    assert torch.equal(first.pixels, batch.pixels)
    assert list(batch.skipped) == ["broken.jpg"]
    assert batch.readable.tolist() == [index != 20 for index in range(37)]
    assert batch.labels.tolist() == ["ab".index(sample.label) for sample in samples]
    for (sample, side, (across, down)), pixels in zip(rows, batch.pixels, strict=True):
        if sample.path != "broken.jpg":
            whole = resize(Image.open(tmp_path / sample.path), side)
            expected = crop(whole, int(down * (whole.height - 223)), int(across * (whole.width - 223)), 224, 224)
            assert np.abs(np.array(expected, int) - pixels.numpy()).max() <= 2
