"""A recipe is everything that decides a run, but for the data and the seed. It is read from TOML, and checked."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import compress, pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from msgspec import Meta, ValidationError, convert
from msgspec.inspect import type_info

from vggzoo.errors import SettingError, did_you_mean
from vggzoo.models.registry import zoo
from vggzoo.paper import CROP

FORMAT = 1

Table = dict[str, Any]
Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, le=0.99)]
Amount = Annotated[float, Meta(ge=0, le=10**9)]
Count = Annotated[int, Meta(ge=0, le=10**9)]
_KINDS = {"BoolType": "true or false", "IntType": "a whole number", "FloatType": "a number", "StrType": "text"}


@dataclass(frozen=True)
class Stage:
    """One run of SGD. The defaults are the paper's where it gives a figure; docs/training.md explains each key."""

    name: str
    model: str = "vgg_d_repro"
    start: Literal["random", "pretrained", "previous", "shallower"] = "random"
    init: Literal["normal", "glorot", "kaiming"] = "normal"
    tune: Literal["all", "fc", "fc8"] = "all"
    objects: Literal["none", "largest", "all"] = "none"
    regress: Literal["none", "shared", "per-class"] = "none"

    short_side: tuple[Annotated[int, Meta(ge=CROP, le=2048)], ...] = (256,)
    flip: bool = True
    colour_shift: Share = 0.1
    standardise: bool = False

    batch: Annotated[int, Meta(ge=1, le=2**20)] = 256
    learning_rate: Amount = 0.01
    momentum: Annotated[float, Meta(ge=0, le=0.9999)] = 0.9
    weight_decay: Share = 5e-4
    dropout: Rate = 0.5
    label_smoothing: Rate = 0.0
    mixup: Amount = 0.0
    average: Annotated[float, Meta(ge=0, le=0.999999)] = 0.0

    epochs: Amount = 74.0
    steps: Count = 0
    schedule: Literal["plateau", "fixed", "cosine"] = "plateau"
    warmup: Share = 0.0
    drops: Count = 3
    patience: Annotated[int, Meta(ge=1, le=10**9)] = 3
    min_gain: Share = 0.001
    drop_at: tuple[Share, ...] = (0.5, 0.75, 0.9)
    validate_every: Annotated[float, Meta(ge=0.001, le=10**9)] = 1.0

    @property
    def test_side(self) -> int:
        """Section 4.1: Q = S, or the middle of the range for a jittered net."""
        return (self.short_side[0] + self.short_side[-1]) // 2

    def length(self, pictures: int) -> int:
        """The steps that the stage takes, unless a plateau ends it sooner."""
        return self.steps or (self._steps_in(self.epochs, pictures) if self.epochs else 0)

    def interval(self, pictures: int) -> int:
        """The steps between validations."""
        return self._steps_in(self.validate_every, pictures)

    def _steps_in(self, epochs: float, pictures: int) -> int:
        return max(1, round(epochs * pictures / self.batch))


@dataclass(frozen=True)
class Lengthening:
    """Up to `step`, the stage was trained as one of `length` steps."""

    stage: str
    step: int
    length: int


@dataclass(frozen=True)
class Recipe:
    name: str
    stages: tuple[Stage, ...]
    lengthened: tuple[Lengthening, ...] = ()
    """In the run that follows this recipe, earliest first."""

    @classmethod
    def from_record(cls, record: Table) -> "Recipe":
        """A key that recipes have gained since the record was made has its default."""

        def frozen(value: Any) -> Any:
            return tuple(value) if isinstance(value, list) else value

        stages = tuple(Stage(**{key: frozen(value) for key, value in stage.items()}) for stage in record["stages"])
        return cls(record["name"], stages, tuple(Lengthening(**one) for one in record.get("lengthened", ())))

    def record(self) -> Table:
        return {key: value for key, value in asdict(self).items() if value}

    def changes_of(self, stage: Stage) -> list[Lengthening]:
        return [one for one in self.lengthened if one.stage == stage.name]

    def scheduled(self, stage: Stage, length: int) -> Stage:
        """`stage` with the warm-up that it began with. As a share of a greater `length`, that would begin again."""
        first = next((one.length for one in self.changes_of(stage) if one.step), None)
        return replace(stage, warmup=round(stage.warmup * first) / length) if first else stage

    @property
    def objects(self) -> str:
        """Which of a picture's boxes are samples. All stages agree on it."""
        return self.stages[0].objects


_KEYS: dict[str, Any] = {key.name: key.type for key in fields(Stage) if key.name != "name"}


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
    """`value` as the type that `Stage` declares for `key`. One number will do for a list."""
    kind, many = _KEYS[key], get_origin(_KEYS[key]) is tuple
    try:
        checked = convert([value] if many and not isinstance(value, list) else value, kind)
    except ValidationError:
        info: Any = type_info(get_args(kind)[0] if many else kind)
        allowed = _KINDS.get(type(info).__name__) or f"one of {', '.join(get_args(kind))}"
        span = f" from {info.ge:,} to {info.le:,}" if hasattr(info, "ge") else ""
        raise SettingError(
            f"{key} must be {allowed}{span}{many * ', or a list'}, not {value!r} (in {where})."
        ) from None
    if key == "short_side" and not (len(checked) in (1, 2) and checked[0] <= checked[-1]):
        raise SettingError(f"short_side must be one size or [least, most], not {value!r} (in {where}).")
    return checked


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
