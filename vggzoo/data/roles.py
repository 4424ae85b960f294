"""Folders that are named for a role and not for a class, such as images/, masks/ and part_1/."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from vggzoo.data.images import UnreadableImage, read_image
from vggzoo.data.samples import SPLIT_NAMES
from vggzoo.data.table import plain
from vggzoo.data.walk import Folder, Pictures

_SPLIT = f"(?:{'|'.join(SPLIT_NAMES)})"
_MASK = r"(?:mask|annotation|label|trimap|groundtruth|gt|seg(?!train|val|test)|segmentation)"
_MASKS = re.compile(rf"{_SPLIT}?{_MASK}{{1,2}}s?(class|object|map|fine|image|path|file)?s?{_SPLIT}?")
_MASK_ENDING = re.compile(rf"[ _.-]{_MASK}([ _-]?\d)?$", re.IGNORECASE)
_IMAGES = re.compile(r"(jpe?g|png|all|raw)?(image|img)s?")
_SPLITS = re.compile(rf"{_SPLIT}(set|data|images|\d+)?")
_SHARD = re.compile(r"(.+[ _-])?(part|shard|batch|chunk|images)[ _-]?\d+(-of-\d+)?", re.IGNORECASE)


def is_mask_name(name: str) -> bool:
    return bool(_MASKS.fullmatch(plain(name)))


def without_masks(root: Path, pictures: Pictures) -> Pictures:
    """Without the folders of masks, and the masks that lie beside their pictures. `masks` beside `hats` is a class."""
    children = _children(pictures)
    suspects: dict[Folder, list[Folder]] = defaultdict(list)
    others: dict[Folder, list[Folder]] = defaultdict(list)  # under each folder
    for folder in pictures:
        if depth := next((depth for depth, name in enumerate(folder, start=1) if is_mask_name(name)), 0):
            suspects[folder[:depth]].append(folder)
        else:
            for depth in range(len(folder) + 1):
                others[folder[:depth]].append(folder)
    masks = set()
    for top, inside in suspects.items():
        beside = [plain(name) for name in children[top[:-1]] if not is_mask_name(name)]
        are_roles = bool(beside) and all(_IMAGES.fullmatch(name) or _SPLITS.fullmatch(name) for name in beside)
        if are_roles or _are_masks_of(root, pictures, inside, others[top[:-1]]):
            masks.update(inside)
    return {
        folder: _without_masks_beside(root.joinpath(*folder), names)
        for folder, names in pictures.items()
        if folder not in masks
    }


def _are_masks_of(root: Path, pictures: Pictures, suspects: list[Folder], others: list[Folder]) -> bool:
    by_stem = {_stem(name): (*folder, name) for folder in others for name in pictures[folder]}
    files = [(*folder, name) for folder in suspects for name in pictures[folder]]
    pairs = [(file, picture) for file in files if (picture := by_stem.get(_MASK_ENDING.sub("", _stem(file[-1]))))]
    return 2 * len(pairs) > len(files) and _look_like_masks(root, pairs)


def _without_masks_beside(folder: Path, names: list[str]) -> list[str]:
    """a_mask.png beside a.png."""
    by_stem = {_stem(name): name for name in names}
    ends = {name: end.start() for name in names if (end := _MASK_ENDING.search(_stem(name)))}
    masks = {name: by_stem[name[:end]] for name, end in ends.items() if name[:end] in by_stem}
    if masks and _look_like_masks(folder, [((mask,), (picture,)) for mask, picture in masks.items()]):
        return [name for name in names if name not in masks]
    return names


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _look_like_masks(root: Path, pairs: Sequence[tuple[Folder, Folder]]) -> bool:
    """Whether, in a few pairs, the first is flat and much flatter than the second. Numbered photos pair up too."""
    try:
        tried = [[_texture(root.joinpath(*file)) for file in pair] for pair in pairs[:: len(pairs) // 3 + 1]]
    except UnreadableImage:  # whoever reads the picture reports it
        return False
    mask, picture = np.median(tried, axis=0)
    return bool(mask < 0.25 and 2 * mask < picture)


def _texture(file: Path) -> float:
    """The share of pixels that differ from the next."""
    pixels = np.asarray(read_image(file))
    return float((pixels != np.roll(pixels, 1, axis=1)).any(axis=2).mean())


def without_roles(folders: Collection[Folder]) -> dict[Folder, Folder]:
    """Each folder without the names that only hold pictures: `images` by itself, or shards beside one another."""
    roles: set[str] = set()
    classes: set[str] = set()
    for names in _children(folders).values():
        shards = len(names) > 1 and all(map(_SHARD.fullmatch, names))
        (roles if shards or all(_IMAGES.fullmatch(plain(name)) for name in names) else classes).update(names)
    roles -= classes
    return {folder: tuple(name for name in folder if name not in roles) for folder in folders}


def _children(folders: Iterable[Folder]) -> dict[Folder, set[str]]:
    children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return children
