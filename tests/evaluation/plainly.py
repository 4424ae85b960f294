"""Section 3.2 with the plain module, and the models and pictures that the tests of evaluation share."""

import numpy as np
import torch
from narrow_nets import seeded
from PIL import Image

from tests import plain
from vggzoo.weights.folder import save_folder

PETS = ("ant", "bee", "cat", "dog", "eel", "fox", "gnu")


def saved(folder, names=PETS, seed=0, outputs=None, **options):
    model = seeded("vgg_narrow_a", seed, num_classes=outputs or len(names))
    save_folder(model, folder, origin="Seeded random numbers", licence="mit", class_names=names, **options)
    return model


def picture(path, height=60, width=80, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(plain.noise(height, width, seed))
    image.save(path, "PNG", **options)
    return image


@torch.no_grad()
def forward(model, pixels):
    """Probabilities. On a large picture timm's head averages the positions, and fc8 is linear."""
    return model(plain.as_input(model, pixels))[0].softmax(0).numpy()


@torch.no_grad()
def fc8_map(model, pixels):
    return model.head.fc(torch.from_numpy(plain.relu7(model, pixels)))


def single_crop(model, image, short_side):
    pixels = np.asarray(plain.rescaled(image, short_side))
    top, left = (round((length - 224) / 2) for length in pixels.shape[:2])
    return forward(model, pixels[top : top + 224, left : left + 224])


def dense(model, image, short_side):
    pixels = np.asarray(plain.rescaled(image, short_side))
    return np.mean([fc8_map(model, one).mean((0, 1)).softmax(0).numpy() for one in (pixels, pixels[:, ::-1])], axis=0)


def crops(image, short_side):
    pixels = np.asarray(plain.rescaled(image, short_side))
    for row in range(5):
        for column in range(5):
            top, left = round(row * (len(pixels) - 224) / 4), round(column * (pixels.shape[1] - 224) / 4)
            yield pixels[top : top + 224, left : left + 224]
            yield pixels[top : top + 224, left : left + 224][:, ::-1]
