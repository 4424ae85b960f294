"""From a TOML file and the command line's changes to a checked recipe."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from vggzoo.errors import SettingError, did_you_mean
from vggzoo.registry import zoo
from vggzoo.training.recipe import FORMAT, Recipe, Stage

Table = dict[str, Any]

_KEYS = {key.name: key for key in fields(Stage) if key.name != "name"}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def read_recipe(source: str | Path, changes: Sequence[str] = (), model: str | None = None) -> Recipe:
    """The recipe of that name or at that path. A change is `key=value` for all stages or `stage.key=value` for one."""
    path = _find(str(source))
    shared = _parse(path)
    if (version := shared.pop("format", FORMAT)) != FORMAT:
        raise SettingError(f"{path} has format {version!r}. This vggzoo reads `format = {FORMAT}` only.")
    own = shared.pop("stages", {"train": {}})
    if not (isinstance(own, dict) and own and all(isinstance(table, dict) for table in own.values())):
        raise SettingError(f"In {path}, each stage must be a table with a heading like [stages.first].")
    if odd := [name for name in own if not (name.isascii() and name.replace("-", "_").isidentifier())]:
        raise SettingError(f'In {path}, rename the stage "{odd[0]}": a letter, then letters, digits, - or _.')
    if len({name.lower() for name in own}) < len(own):
        raise SettingError(f"In {path}, two stages differ only in case, and could share a folder. Rename one.")
    shared = _checked(shared, str(path))
    own = {name: _checked(table, f"stage {name} of {path}") for name, table in own.items()}

    # A change to one stage outranks a change to all, whichever is given first.
    parsed = sorted(map(_parse_change, changes), key=lambda change: bool(change[0]))
    chosen = list(own)
    for stage, key, value in parsed:
        if (stage, key) == ("", "stages"):
            names = value if isinstance(value, list) else str(value).split(",")
            wanted = {_known_stage(str(name).strip(), own) for name in names or [""]}
            chosen = [name for name in own if name in wanted]
        elif (stage, key) == ("", "model"):
            model = model or str(value)
        else:
            for name in [_known_stage(stage, own)] if stage else own:
                own[name] = _merged(own[name], _checked({key: value}, "--set"))
    if model:
        if all("model" in own[name] for name in chosen):
            raise SettingError(f"Every chosen stage of {path} names its own model. Use --set STAGE.model=NAME.")
        shared["model"] = model
    stages = tuple(_chained(_shallow_first([Stage(name, **_merged(shared, own[name])) for name in chosen]), own))
    _check_regression(stages)
    return Recipe(path.stem, stages)


def _find(source: str) -> Path:
    recipes = zoo().recipes
    if source in recipes:
        return recipes[source].path
    if not Path(source).is_file():
        raise SettingError(
            f'"{source}" is neither a recipe nor a file.{did_you_mean(source, recipes)} '
            f"The recipes: {', '.join(sorted(recipes))}."
        )
    return Path(source)


def _parse(path: Path) -> Table:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SettingError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"{path} is not valid TOML: {error}.") from error
    if not table:
        raise SettingError(f"{path} holds no settings. Write a line like `epochs = 10` in it.")
    return table


def _parse_change(change: str) -> tuple[str, str, Any]:
    """The stage (empty for all), the key and the value."""
    target, equals, text = map(str.strip, change.partition("="))
    if not (equals and text):
        raise SettingError(f'--set takes key=value or stage.key=value, not "{change}".')
    stage, _, key = target.removeprefix("stages.").rpartition(".")
    try:
        return stage, key, text if key == "model" else tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # a word needs no quotes
        return stage, key, text


def _known_stage(name: str, stages: Table) -> str:
    if name not in stages:
        raise SettingError(f'There is no stage "{name}".{did_you_mean(name, stages)} The stages: {", ".join(stages)}.')
    return name


def _merged(older: Table, newer: Table) -> Table:
    """`steps` outranks `epochs`, so a newer length in epochs has to clear it."""
    return older | ({"steps": 0} if "epochs" in newer else {}) | newer


def _checked(table: Table, where: str) -> Table:
    for key in table:
        if key not in _KEYS:
            hint = did_you_mean(key.lower(), [*_KEYS, "stages"]) or f" The keys: {', '.join(_KEYS)}."
            raise SettingError(f'There is no key "{key}" (in {where}).{hint}')
    return {key: _value(key, value, where) for key, value in table.items()}


def _value(key: str, value: Any, where: str) -> Any:
    """`value` as the type that `Stage` declares for `key`."""
    kind, bounds = _KEYS[key].type, _KEYS[key].metadata.get("range")
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise SettingError(f"{key} must be one of {', '.join(get_args(kind))}, not {value!r} (in {where}).")
        return value
    many = get_origin(kind) is tuple
    single: Any = get_args(kind)[0] if many else kind
    items = value if many and isinstance(value, list) else [value]
    types = (int, float) if single is float else (single,)
    if not all(type(item) in types and (not bounds or bounds[0] <= item <= bounds[1]) for item in items):
        span = f" from {bounds[0]:,} to {bounds[1]:,}" if bounds else ""
        raise SettingError(f"{key} must be {_KINDS[single]}{span}{many * ', or a list'}, not {value!r} (in {where}).")
    if key == "short_side" and not (len(items) in (1, 2) and items[0] <= items[-1]):
        raise SettingError(f"short_side must be one size or [least, most], not {value!r} (in {where}).")
    return tuple(map(single, items)) if many else single(value)


def _shallow_first(stages: list[Stage]) -> list[Stage]:
    """Only a deeper net starts from A. One with A's own layers, as A-LRN has, is trained in its place."""
    for number, (first, second) in enumerate(pairwise(stages)):
        one, other = (zoo().nets.get(stage.model) for stage in (first, second))
        if (first.start, second.start) == ("random", "shallower") and one and other and one.blocks == other.blocks:
            stages[number] = replace(first, model=second.model)
    return stages


def _chained(stages: list[Stage], own: dict[str, Table]) -> Iterator[Stage]:
    """The stages to run, each knowing its net."""
    before = None
    for stage in stages:
        if stage.mixup and stage.batch % 2:
            raise SettingError(f"Mixup blends pairs, so stage {stage.name} needs an even batch, not {stage.batch}.")
        if stage.start in ("previous", "shallower"):
            if before is None:
                raise SettingError(
                    f"Stage {stage.name} starts from the stage before it, and there is none. "
                    f"Give weights with --model, and --set {stage.name}.start=pretrained."
                )
            if stage.start == "shallower" and stage.model == before.model:
                continue  # the net that was asked for is the shallow one, and it has been trained
            if stage.start == "previous":
                if own[stage.name].get("model", before.model) != before.model:
                    raise SettingError(f"Stage {stage.name} continues {before.model}, so it can name no other model.")
                stage = replace(stage, model=before.model)
        yield stage
        before = stage


def _check_regression(stages: Sequence[Stage]) -> None:
    if len({stage.objects for stage in stages}) > 1:
        raise SettingError("All stages learn from the same samples. Set objects once, for all of them.")
    regresses = [stage.regress != "none" for stage in stages]
    if regresses[0] or regresses != sorted(regresses):
        raise SettingError(
            "Ranking boxes needs a classifier, so a recipe's first stages must train one and only its last regress. "
            "To keep a pretrained classifier as it is, give its stage epochs=0."
        )
    for stage in compress(stages, regresses):
        if stage.objects == "none":
            raise SettingError(f"Stage {stage.name} regresses boxes. Set objects to largest or all.")
        if stage.mixup or stage.label_smoothing:
            raise SettingError(f"Stage {stage.name} regresses boxes, so can have no mixup or label_smoothing.")
