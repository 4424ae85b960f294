"""What the names of folders say of the pictures in them: a class, a split, or only a role, as images/ and masks/ do."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from vggzoo.data.files import Folder, Pictures
from vggzoo.data.images import UnreadableImage, read_image
from vggzoo.data.samples import SPLIT_NAMES, SPLIT_PATTERN, Dataset, Sample, Split, composed, first_few
from vggzoo.data.table import plain
from vggzoo.errors import DataError

_Meanings = dict[Folder, tuple[str | None, Split | None]]
"""The class and the split of each folder."""

_SPLIT_FOLDER = re.compile(rf"(?P<prefix>.+[_ -])?(?P<split>{SPLIT_PATTERN})(?:[_ -]?(?:set|data|images|\d+))?")
_NEVER_A_CLASS = {"test", "testing", "val", "validation"}
_NO_CLASS = {"images", "unknown", "unlabeled", "unlabelled"}

_MASK = r"(?:mask|annotation|label|trimap|groundtruth|gt|seg(?!train|val|test)|segmentation)"
_MASKS = re.compile(rf"({SPLIT_PATTERN})?{_MASK}{{1,2}}s?(class|object|map|fine|image|path|file)?s?({SPLIT_PATTERN})?")
_MASK_AFFIX = re.compile(rf"([ _.-]cp)?[ _.-]{_MASK}s?([ _-]?\d)?$|^{_MASK}s?[ _.-]", re.IGNORECASE)
_IMAGES = re.compile(r"(jpe?g|png|all|raw)?(image|img)s?")
_SHARD = re.compile(r"(.+[ _-])?(part|shard|batch|chunk|fold|images)[ _-]?\d+(-of-\d+)?", re.IGNORECASE)
_VERSION = re.compile(r"(original|orig|raw|augmented|aug|resized|cropped|(pre)?processed)s?(image|data|dataset)?s?")
_GROUP = re.compile(r"(patient|subject|participant|case|video|slide|lesion)[ _-]?\d+", re.IGNORECASE)


def by_folder_names(root: Path, pictures: Pictures, roles: bool = True) -> Dataset:
    """A picture that lies in no class's folder is kept, without a label. With `roles`, `images` and shards are none."""
    short = _without_roles(pictures) if roles else {folder: folder for folder in pictures}
    passed = {name for folder in pictures for name in folder if name not in short[folder]}
    levels = map(set, zip(*pictures, strict=False))
    above = (name for (name,) in takewhile(lambda names: len(names) == 1 and names <= passed, levels))
    meanings = _meanings(root.joinpath(*above), list(dict.fromkeys(short.values())))
    samples: list[Sample] = []
    for folder, names in pictures.items():
        prefix = "".join(f"{name}/" for name in folder)
        label, split = meanings.get(short[folder], (None, None))
        group = next((name for name in folder if label and name != label and _GROUP.fullmatch(name)), None)
        samples += (Sample(prefix + name, label and composed(label), split, group) for name in names)
    no_labels = (
        f"{root} has no class folders, and so no labels: {first_few(sorted(passed), 3)} can be no class. Put the "
        "pictures in a folder for each class, or give a CSV list with the columns path and label."
        + (" If those are the classes after all, add --label-column none." if len(passed) > 1 else "")
    )
    return Dataset(root, tuple(samples), no_labels=no_labels if passed else None)


def split_named(name: str) -> Split | None:
    """The split in the name of a folder or a list, such as train_images or val_labels."""
    match = _SPLIT_FOLDER.fullmatch(re.sub(r"[_ -]?(labels|annotations|list)$", "", name.strip().casefold()))
    return SPLIT_NAMES[match["split"]] if match and not match["prefix"] else None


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
        are_roles = bool(beside) and all(_IMAGES.fullmatch(name) or _SPLIT_FOLDER.fullmatch(name) for name in beside)
        if are_roles or _are_masks_of(root, pictures, inside, others[top[:-1]]):
            masks.update(inside)
    return {
        folder: _without_masks_beside(root.joinpath(*folder), names)
        for folder, names in pictures.items()
        if folder not in masks
    }


def _without_roles(folders: Collection[Folder]) -> dict[Folder, Folder]:
    """Each folder without the names that only hold pictures: `images` by itself, or shards or versions of the data."""
    roles: set[str] = set()
    classes: set[str] = set()
    children = _children(folders)
    for parent, names in children.items():
        versions = all(_VERSION.fullmatch(plain(name)) and len(children.get((*parent, name), ())) > 1 for name in names)
        shards = len(names) > 1 and (versions or all(map(_SHARD.fullmatch, names)))
        (roles if shards or all(_IMAGES.fullmatch(plain(name)) for name in names) else classes).update(names)
    roles -= classes
    return {folder: tuple(name for name in folder if name not in roles) for folder in folders}


def _meanings(root: Path, folders: Collection[Folder]) -> _Meanings:
    tops = _by_first_name(folders)
    splits = _splits(tops)
    # A lone `train` beside `bus` and `car` is a class, unless it has class folders of its own.
    if len(splits) > 1 or any(len(tops) == 1 or len(_by_first_name(tops[split])) > 1 for split in splits):
        return _splits_then_classes(root, tops, splits)

    _refuse_hidden_split(root, tops)
    inner_splits = {top: _splits(_by_first_name(inside)) for top, inside in tops.items()}
    divided = [top for top in tops if len(set(inner_splits[top].values())) > 1]
    if not divided:
        return {folder: (folder[0], None) for folder in folders if folder}
    if len(tops) == 1:  # the root is a level too high
        (top,) = tops
        return {(top, *folder): meaning for folder, meaning in _meanings(root / top, tops[top]).items()}
    if all(len(folder) == 2 and folder[1] in inner_splits[folder[0]] for folder in folders if folder):
        return {folder: (folder[0], inner_splits[folder[0]][folder[1]]) for folder in folders if folder}
    raise DataError(f"{root} holds a data set with splits beside other pictures. Did you mean {root / divided[0]}?")


def _refuse_hidden_split(root: Path, tops: dict[str, list[Folder]]) -> None:
    """A folder that is about to become a class, although all but certainly a split."""
    for top, inside in tops.items():
        if len(tops) > 1 and (match := _SPLIT_FOLDER.fullmatch(top.strip().casefold())):
            wrapped = list(_by_first_name(inside)) == [top]
            has_classes = not match["prefix"] and len(_by_first_name(inside)) > 1
            if wrapped or has_classes or top.casefold() in _NEVER_A_CLASS:
                raise DataError(
                    f'In {root}, "{top}" looks like a split but its neighbours do not. Name the splits train, val and '
                    "test, move it out or, if these are all classes, list the pictures in a CSV."
                )


def _splits_then_classes(root: Path, tops: dict[str, list[Folder]], splits: dict[str, Split]) -> _Meanings:
    if strays := [top for top in tops if top not in splits]:
        split = next((name for name in splits if splits[name] == "train"), next(iter(splits)))
        raise DataError(
            f'In {root}, "{split}" looks like a split but "{strays[0]}" does not. Move "{strays[0]}" out, give '
            f"{root / split} alone or, if these are all classes, list the pictures in a CSV."
        )
    trained = {folder[0] for top in tops if splits[top] == "train" for folder in tops[top] if folder}
    meanings: _Meanings = {}
    for top, inside in tops.items():
        # Archives often unpack to train/train/, and loaders that insist on a class have led to test/unknown/.
        names = list(_by_first_name(inside))
        wrapped = len(names) == 1 and names[0].casefold() in {top.casefold(), *_NO_CLASS}
        depth = 1 if wrapped and (len(trained) < 2 or names[0] not in trained) else 0
        meanings |= {(top, *folder): (folder[depth] if folder[depth:] else None, splits[top]) for folder in inside}
    return meanings


def _splits(names: Iterable[str]) -> dict[str, Split]:
    """`seg_train` is a split beside `seg_test`, but `steam_train` is not one beside `goods_train`."""
    by_prefix: dict[str | None, dict[str, Split]] = defaultdict(dict)
    for name in names:
        if match := _SPLIT_FOLDER.fullmatch(name.strip().casefold()):
            by_prefix[match["prefix"]][name] = SPLIT_NAMES[match["split"]]
    return {
        name: split
        for group in by_prefix.values()
        for name, split in group.items()
        if name.strip().casefold() in SPLIT_NAMES or len(set(group.values())) > 1
    }


def _are_masks_of(root: Path, pictures: Pictures, suspects: list[Folder], others: list[Folder]) -> bool:
    by_stem = {_stem(name): (*folder, name) for folder in others for name in pictures[folder]}
    files = [(*folder, name) for folder in suspects for name in pictures[folder]]
    pairs = [(file, picture) for file in files if (picture := by_stem.get(_MASK_AFFIX.sub("", _stem(file[-1]))))]
    return 2 * len(pairs) > len(files) and _look_like_masks(root, pairs)


def _without_masks_beside(folder: Path, names: list[str]) -> list[str]:
    """a_mask.png beside a.png."""
    by_stem = {_stem(name): name for name in names}
    bare = {name: _MASK_AFFIX.sub("", _stem(name)) for name in names if _MASK_AFFIX.search(_stem(name))}
    masks = {name: by_stem[stem] for name, stem in bare.items() if stem in by_stem}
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


def _by_first_name(folders: Iterable[Folder]) -> dict[str, list[Folder]]:
    groups = defaultdict(list)
    for folder in folders:
        if folder:
            groups[folder[0]].append(folder[1:])
    return dict(groups)


def _children(folders: Iterable[Folder]) -> dict[Folder, set[str]]:
    children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return children
