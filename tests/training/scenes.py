"""Small data sets and short recipes for the tests of training."""

import json

import numpy as np
from PIL import Image

from vggzoo.data.datasets import open_dataset
from vggzoo.training.loop import Machine, Silent
from vggzoo.training.pictures import choose_pictures
from vggzoo.training.recipe import read_recipe

CPU = Machine("cpu", "fp32", workers=1)
CLASSES = ("blue", "green", "red")
# Net A alone, narrow, with the scaled initialisation that a narrow net needs.
NARROW_A = ("stages=a", "a.model=vgg_narrow_a", "init=glorot", "batch=4")


class Heard(Silent):
    def __init__(self):
        self.remarks = []

    def remark(self, text):
        self.remarks.append(text)


def paint(root, train=6, val=3):
    """Three classes of mottled pictures in several shapes, each class tinted by its name."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for number, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                blots = random.integers(0, 170, (12, 12, 3), np.uint8)
                blots[..., 2 - number] += 80
                size = [(300, 240), (250, 333), (120, 90)][index % 3]
                Image.fromarray(blots).resize(size, Image.BICUBIC).save(root / split / name / f"{index}.jpg")
    return root


def pictures_in(root):
    return choose_pictures(open_dataset(root), 0)


def narrow_a(*changes):
    return read_recipe("ilsvrc", [*NARROW_A, *changes])


def records(out, kind):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]
