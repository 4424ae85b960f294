"""Finds again, in DATA, the pictures that `vggzoo train` held out for a model, and those that it learnt from."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from vggzoo.data.files import Content, contents_of
from vggzoo.data.samples import Dataset, Sample
from vggzoo.errors import DataError, RunError
from vggzoo.models.load import resolve
from vggzoo.runs.results import Record, short_path
from vggzoo.runs.training import pictures_of
from vggzoo.splits.copies import leaks


def recorded(models: Sequence[str]) -> list[Record]:
    """The lines of `pictures.jsonl` in the models' runs, which must have held out the same pictures."""
    first, *others = ([*pictures_of(model)] for model in models)
    for model, other in zip(models[1:], others, strict=True):
        if _val_hashes(other) != _val_hashes(first):
            raise DataError(f"{models[0]} and {model} held out different pictures. Evaluate each by itself.")
    return first


def held_out(dataset: Dataset, lines: Sequence[Record], model: str) -> Dataset:
    """The pictures of a data set without a val split that are `recorded` as held out: all of them, unchanged."""
    val = _found(dataset, [line for line in lines if line["split"] == "val" and line["stamp"]], model)
    trained = {line["path"] for line in lines if line["split"] == "train"}
    train = tuple(sample for sample in dataset.samples if sample.path in trained)
    has_leaks = leaks(train, val, {line["path"]: line["copies"] for line in lines})  # as a run of format 1 may have
    remark = f"These are the pictures that {resolve(model).title} held out from its training."
    return replace(dataset, samples=val, train=train if has_leaks else (), remarks=(*dataset.remarks, remark))


def trained_on(model: str, contents: Sequence[Content]) -> int:
    """How many of these files the model's run learnt from. 0 if it has no records."""
    counts = Counter(content.sha256.hex() for content in contents)
    with suppress(RunError):
        return sum(counts.pop(line["sha256"], 0) for line in pictures_of(model) if line["split"] == "train")
    return 0


def _val_hashes(lines: Sequence[Record]) -> list[str]:
    return sorted(line["sha256"] for line in lines if line["split"] == "val")


def _found(dataset: Dataset, lines: Sequence[Record], model: str) -> tuple[Sample, ...]:
    """The sample for each line: one of the same content and label, and if possible of the same path."""
    by_path, paths = {sample.path: sample for sample in dataset.samples}, [line["path"] for line in lines]
    in_place = {path: by_path[path] for path in paths if path in by_path}
    candidates = list((in_place if len(in_place) == len(paths) else in_place | by_path).values())
    by_hash = defaultdict(list)
    for sample, content in zip(candidates, contents_of(list(map(dataset.file, candidates))), strict=True):
        by_hash[content.sha256.hex()].append(sample)
    found, faults = [], []
    for line in lines:
        same = by_hash[line["sha256"]]
        if match := next((sample for sample in same if line.get("label") in (None, sample.label)), None):
            same.remove(match)
            found.append(replace(match, split="val"))
        else:
            fault = "has another label" if same else "has changed" if line["path"] in by_path else "is missing"
            faults.append(f"{short_path(line['path'])} {fault}")
    if faults:
        raise DataError(
            f"{dataset.source or dataset.root} lacks {len(faults):,} of the {len(lines):,} pictures that {model} held "
            f"out: {faults[0]}. Give the data as it was trained on, or a list with a val split of your own."
        )
    return tuple(found)
