"""Recognises published weight files by their checksums."""

import hashlib
from pathlib import Path

from torchvision.models import get_model_weights, list_models

_OXFORD = "Trained on ILSVRC-2012 by Simonyan and Zisserman: Oxford's release", "cc-by-4.0"
_TORCHVISION = "Trained on ImageNet-1k by the torchvision project; not the paper's weights", "bsd-3-clause"
_RELEASES = {  # by sha256 or, where nothing else is published, md5
    "a6196bc498e45ea4cb2637114ae8db9410cf1556fd60a55ae93272371beba197": _OXFORD,  # D, Caffe
    "b5c644beabd7cf06bdd9065cfd674c97": _OXFORD,  # E, Caffe
    "64373286793e3c8b2b4e3219cbf3544b": _OXFORD,  # D, Keras
    "cbe5617147190e668d6c5d5026f83318": _OXFORD,  # E, Keras
    "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8": _TORCHVISION,  # D, as timm saved it
}
UNKNOWN = "unknown"


def identify(file: Path, kind: str) -> tuple[str, str]:
    """Origin and licence. Only a checksum shows a file to be a known release: any name can be given to any file."""
    sha256, md5 = (_digest(file, algorithm) for algorithm in ("sha256", "md5"))
    known = _RELEASES.get(sha256) or _RELEASES.get(md5) or (_TORCHVISION if sha256[:8] in _torchvision_sums() else None)
    origin, licence = known or ("Of unknown training", UNKNOWN)
    return f"{origin}. Converted from {file.name} ({kind}, sha256 {sha256[:16]})", licence


def _digest(file: Path, algorithm: str) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def _torchvision_sums() -> set[str]:
    """torchvision ends each file's name with the start of its sha256."""
    releases = (get_model_weights(name)["IMAGENET1K_V1"] for name in list_models(include="vgg*"))
    return {Path(release.url).stem[-8:] for release in releases}
