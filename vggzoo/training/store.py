"""A run's folder: what the run is, its checkpoint, its metrics, and the model that each stage leaves."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

from msgspec import convert
from torch import Tensor

from vggzoo.data.files import Content
from vggzoo.data.images import UNRECORDED, Reading
from vggzoo.errors import RunError
from vggzoo.files import replacing, write_lines, write_text
from vggzoo.runs.job import require_free
from vggzoo.runs.results import Record
from vggzoo.runs.training import DESCRIPTION, FORMAT, PICTURES
from vggzoo.training.lengthening import LENGTH_KEYS, lengthen
from vggzoo.training.pictures import Colours, Pictures, Survey, measure_colours
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.training.validation import Validation
from vggzoo.weights.folder import read_config
from vggzoo.weights.hub import CONFIG, WEIGHTS
from vggzoo.weights.tensors import load_tensors, save_tensors

CHECKPOINT_FORMAT = 1

CLASSIFIER = "classifier"
"""The folder of a localiser's own copy of its classifier."""
_OVERWRITTEN = (CONFIG, WEIGHTS, CLASSIFIER, "checkpoint.safetensors", "metrics.jsonl", "report.html", "stages")


class RunFolder:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self.recipe = path, recipe
        self.description, self.checkpoint = path / DESCRIPTION, path / "checkpoint.safetensors"
        self._metrics, self._pictures = path / "metrics.jsonl", path / PICTURES
        self._validation = path / "validation.json"

    def as_stored(self) -> "RunFolder":
        """With the recipe that the folder describes."""
        with _reading(self.description):
            return RunFolder(self.path, Recipe.from_record(json.loads(self.description.read_bytes())["recipe"]))

    def model(self, stage: Stage) -> Path:
        """Where a stage leaves its weights. The last one's are the run's, so the folder itself is a model."""
        return self.path if stage == self.recipe.stages[-1] else self.path / "stages" / stage.name

    def _ended(self, stage: Stage) -> tuple[Stage, dict[str, float]] | None:
        """The stage as it was when it left a model, and that model's scores. It may have been lengthened since."""
        if not (self.model(stage) / CONFIG).is_file():
            return None
        with _reading(self.model(stage) / CONFIG):
            notes = read_config(self.model(stage))["vggzoo"]
            stages = Recipe.from_record(notes["recipe"]).stages
            # The run's own model stays in place while stages that were added after it are trained.
            makers = stages[-1:] if self.model(stage) == self.path else stages
            return next(((then, notes["metrics"]) for then in makers if then.name == stage.name), None)

    def scores(self, stage: Stage) -> dict[str, float]:
        """Those of the stage's model, with its `steps`. Empty if it has left none."""
        return ended[1] if (ended := self._ended(stage)) else {}

    def is_finished(self, stage: Stage) -> bool:
        ended = self._ended(stage)
        return bool(ended and all(getattr(ended[0], key) == getattr(stage, key) for key in LENGTH_KEYS))

    def _reached(self, stage: Stage) -> int:
        saved = self.load_checkpoint(stage)
        return max(saved[1]["step"] if saved else 0, int(self.scores(stage).get("steps", 0)))

    def finished(self) -> list[Stage]:
        return list(filter(self.is_finished, self.recipe.stages))

    def stages_done(self) -> int:
        """Up to the last finished one. The folders of those before it may have been deleted."""
        stages = self.recipe.stages
        done = max((at + self.is_finished(stage) for at, stage in enumerate(stages) if self._ended(stage)), default=0)
        for before, stage in pairwise(stages[done:]):
            if self.load_checkpoint(stage):
                raise RunError(f"Stage {stage.name} cannot resume without {self.model(before)}. Put that folder back.")
        return done

    def keep_classifier(self, stage: Stage) -> None:
        """A localiser needs the model that this stage leaves, and the folders of finished stages may be deleted."""
        kept = self.path / CLASSIFIER
        if (kept / CONFIG).is_file():
            return
        if not self.is_finished(stage):
            raise RunError(f"The localiser needs its classifier, {self.model(stage)}. Put that folder back.")
        _copy_model(self.model(stage), kept)

    def survey(self) -> Survey | None:
        """That of the work which the folder holds, if any."""
        if not (stored := self._stored()):
            return None
        with _reading(self._pictures):
            is_first_format = stored["first_format"] == 1
            absent = is_first_format and not self._pictures.exists()
            lines = [] if absent else list(map(json.loads, self._pictures.read_bytes().splitlines()))
            return Survey(
                Reading.from_record(stored["reading"]),
                {line["path"]: Content(bytes.fromhex(line["sha256"]), line["stamp"]) for line in lines},
                {line["path"]: line["copies"] for line in lines if line["copies"] is not None},
                is_first_format,
            )

    def check(self, pictures: Pictures, seed: int) -> tuple[Recipe, list[str]]:
        """The recipe to follow here, and remarks on how it lengthens the folder's work. Other work is refused."""
        if not (stored := self._stored()):
            return self.recipe, []
        old = self.as_stored()._corrected_by(self.recipe)
        with _reading(self.description):
            differences = _recipe_differences(old.recipe, self.recipe)
            differences += _differences(stored, json.loads(json.dumps(self._describe(pictures, seed))))
        recipe, remarks = old.recipe, list[str]()
        if not differences:
            recipe, remarks = lengthen(recipe, self.recipe, len(pictures.train), old.stages_done(), old._reached)
        if changed := RunFolder(self.path, recipe)._changed(pictures):
            differences.append(f"the content of {len(changed):,} of its pictures has changed, such as {changed[0]}")
        if differences:
            raise RunError(
                f"{self.path} holds another run: {'; '.join(differences)}. Repeat its command, or choose another --out."
            )
        return recipe, remarks

    def _corrected_by(self, new: Recipe) -> "RunFolder":
        """A stage that was added to a finished run may change until it has saved something, as when it diverges."""
        if not (self.path / CONFIG).is_file():
            return self
        with _reading(self.path / CONFIG):
            stages, had = list(self.recipe.stages), len(read_config(self.path)["vggzoo"]["recipe"]["stages"])
        for at in reversed(range(had, len(stages))):
            if self._reached(stages[at]):
                break
            stages[at] = next((stage for stage in new.stages if stage.name == stages[at].name), stages[at])
        return RunFolder(self.path, replace(self.recipe, stages=tuple(stages)))

    def claim(self, pictures: Pictures, seed: int) -> Colours:
        """Begin the run in the folder, or take it up again, once checked. The colours are measured once, and kept."""
        if stored := self._stored():
            old = self.as_stored()
            last = old.recipe.stages[-1]
            if len(self.recipe.stages) > len(old.recipe.stages) and old._ended(last):
                _copy_model(self.path, self.model(last))
            if replace(old.recipe, name=self.recipe.name) != self.recipe:
                _write(self.description, stored | {"format": FORMAT, "recipe": self.recipe.record()})
        else:
            stored = self._describe(pictures, seed) | {"colours": asdict(measure_colours(pictures))}
            self._validation.unlink(missing_ok=True)
            _write(self.description, stored)
            write_text(self._metrics, "")
        write_lines(self._pictures, _lines(pictures))
        return Colours(**stored["colours"])

    def _stored(self) -> Record | None:
        if not self.description.is_file():
            require_free(self.path, "train", (*_OVERWRITTEN, self._pictures.name, self._validation.name))
            return None
        with _reading(self.description):
            stored = json.loads(self.description.read_bytes())
            if stored["format"] > FORMAT:
                raise RunError(f"A later vggzoo began {self.path}. Upgrade vggzoo, or choose another --out.")
        if not (self.checkpoint.is_file() or any(self.path.glob(CONFIG)) or any(self.path.glob(f"stages/*/{CONFIG}"))):
            return None  # nothing was saved, so nothing is lost by starting afresh
        return {"reading": UNRECORDED.record(), "first_format": stored["format"]} | stored

    def _changed(self, pictures: Pictures) -> list[str]:
        """The pictures that are not what they were. Until the run ends, one that could not be read may be put right."""
        then, now = (self.survey() or Survey()).contents, pictures.survey.contents
        changed = [path for path in now if path in then and then[path].sha256 != now[path].sha256]
        if changed and not self.is_finished(self.recipe.stages[-1]):
            unreadable = self.skipped()
            return [path for path in changed if path not in unreadable]
        return changed

    def _describe(self, pictures: Pictures, seed: int) -> Record:
        data = {"data": pictures.summary(), "reading": pictures.reading.record()}
        return {"format": FORMAT, "recipe": self.recipe.record(), "seed": seed, **data}

    def save_checkpoint(self, stage: Stage, tensors: dict[str, Tensor], position: Record) -> None:
        facts = {"format": str(CHECKPOINT_FORMAT), "stage": stage.name, "position": json.dumps(position)}
        save_tensors(self.checkpoint, tensors, facts)

    def load_checkpoint(self, stage: Stage) -> tuple[dict[str, Tensor], Record] | None:
        if not self.checkpoint.is_file():
            return None
        try:
            tensors, facts = load_tensors(self.checkpoint)
            return (tensors, json.loads(facts["position"])) if facts["stage"] == stage.name else None
        except (OSError, ValueError, LookupError) as error:
            raise RunError(f"{self.checkpoint} is damaged ({error}). Delete it to begin the stage again.") from error

    def save_validation(self, validation: Validation) -> None:
        write_text(self._validation, json.dumps(vars(validation)) + "\n")

    def validation(self) -> Validation | None:
        """The latest of a classifier. Only the report needs it, and goes without one that is damaged."""
        with suppress(OSError, ValueError):
            return convert(json.loads(self._validation.read_bytes()), Validation)
        return None

    def records(self) -> list[Record]:
        """The metrics so far, without a last line that a kill has cut short."""
        try:
            lines = self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.is_file() else []
            return [json.loads(line) for line in lines if line.strip()]
        except (OSError, ValueError) as error:
            raise RunError(
                f"Cannot read {self._metrics} ({error}). Move it away; the run goes on without it."
            ) from error

    def skipped(self) -> dict[str, str]:
        """The pictures that have been reported as unreadable, each with the reason."""
        return {record["path"]: record["reason"] for record in self.records() if record["kind"] == "skipped"}

    def record(self, record: Record) -> None:
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise RunError(f"Cannot write {self._metrics}: {error.strerror}. The last checkpoint is kept.") from error

    def rewind(self, stage: Stage, count: int) -> None:
        """Keep `count` of the stage's records: those that the checkpoint knows of. The rest are about to recur."""
        records = self.records()
        earlier = sum(record["stage"] != stage.name for record in records)
        write_text(self._metrics, "".join(json.dumps(record) + "\n" for record in records[: earlier + count]))


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RunError(f"Cannot read {file} ({error!r}). Restore it, or choose another --out.") from error


def _write(file: Path, description: Record) -> None:
    write_text(file, json.dumps(description, indent=2) + "\n")


def _copy_model(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in (WEIGHTS, CONFIG):
        with replacing(target / name) as temporary:
            shutil.copyfile(source / name, temporary)


def _lines(pictures: Pictures) -> Iterator[Record]:
    val, copies = {sample.path for sample in pictures.val}, pictures.survey.copies
    labels = {sample.path: sample.label for sample in (*pictures.train, *pictures.val) if not sample.box}
    for path, (sha256, stamp) in pictures.survey.contents.items():
        about = {"path": path, "label": labels.get(path), "split": "val" if path in val else "train"}
        yield about | {"copies": copies.get(path), "sha256": sha256.hex(), "stamp": stamp}


def _recipe_differences(old: Recipe, new: Recipe) -> list[str]:
    """Apart from the stages' lengths, and stages that are added at the end."""
    before, now = ({stage.name: json.loads(json.dumps(asdict(stage))) for stage in one.stages} for one in (old, new))
    if list(before) != list(now)[: len(before)]:
        return [f"its stages were {', '.join(before)}, and are now {', '.join(now)}"]
    return _unequal(
        (f"{name}.{key}", was, now[name][key])
        for name, stage in before.items()
        for key, was in stage.items()
        if key not in LENGTH_KEYS
    )


def _unequal(values: Iterable[tuple[str, object, object]]) -> list[str]:
    return [f"{name} was {was}, and is now {value}" for name, was, value in values if was != value]


def _differences(old: Record, new: Record) -> list[str]:
    ranges = old["reading"]["ranges"], new["reading"]["ranges"]
    found = _unequal([("the seed", old["seed"], new["seed"]), ("the pixel range", *ranges)])
    if old["data"] != new["data"]:
        was, are = ("{train} training and {val} validation pictures".format(**run["data"]) for run in (old, new))
        found.append(f"the data's files or labels have changed (it had {was}, and has {are})")
    return found
