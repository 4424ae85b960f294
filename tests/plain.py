"""What the engine is tested against: the fp32 module, a picture at a time, as in anybody's timm script."""

import numpy as np
import torch
from PIL import Image


def as_input(model, pixels):
    config = model.pretrained_cfg
    scaled = (np.asarray(pixels) / 255 - config["mean"]) / config["std"]
    return torch.from_numpy(scaled).float().permute(2, 0, 1)[None]


def rescaled(image, short_side):
    factor = short_side / min(image.size)
    return image.resize([round(side * factor) for side in image.size], Image.Resampling.BILINEAR)


@torch.no_grad()
def relu7(model, pixels):
    """(height, width, channels)"""
    return model.pre_logits(model.features(as_input(model, pixels)))[0].permute(1, 2, 0).numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def descriptor(model, image, short_side=256, flip=True):
    pixels = np.asarray(rescaled(image, short_side))
    return unit(sum(relu7(model, view).mean(axis=(0, 1)) for view in [pixels, pixels[:, ::-1]][: 1 + flip]))


def cosine(left, right):
    return float(unit(np.ravel(left).astype(float)) @ unit(np.ravel(right).astype(float)))


def noise(height, width, seed=0):
    """Smooth blotches with some grain, so that pictures differ at every scale."""
    random = np.random.default_rng([seed, height, width])
    blotches = Image.fromarray(random.integers(0, 224, (4, 4, 3), np.uint8)).resize((width, height))
    return np.asarray(blotches) + random.integers(0, 32, (height, width, 3), np.uint8)
