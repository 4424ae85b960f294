"""The script that anybody would write with timm: python plain_script.py predict|extract SHORT_SIDE FILE..."""

import sys

import timm
import torch
from PIL import Image
from torchvision.transforms import functional

job, short_side, *files = sys.argv[1:]
model = timm.create_model("vgg16.tv_in1k", pretrained=True).eval().requires_grad_(False)
for file in files:
    image = functional.to_tensor(functional.resize(Image.open(file).convert("RGB"), int(short_side)))
    x = functional.normalize(image, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    both = torch.stack([x, x.flip(2)])
    if job == "predict":
        print(timm.data.ImageNetInfo().index_to_description(model(both).softmax(1).mean(0).argmax().item()))
    else:
        print(model.forward_head(model.forward_features(both), pre_logits=True).mean(0).norm())
