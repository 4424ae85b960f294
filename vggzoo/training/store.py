"""A run's folder: what the run is, its checkpoint, its metrics, and the model that each stage leaves."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

from torch import Tensor

from vggzoo.data.files import Content
from vggzoo.data.images import UNRECORDED, Reading
from vggzoo.errors import RunError
from vggzoo.files import replacing, write_lines, write_text
from vggzoo.runs.job import require_free
from vggzoo.runs.results import Record
from vggzoo.training.pictures import Colours, Pictures, Survey, measure_colours
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.weights.hub import CONFIG, WEIGHTS
from vggzoo.weights.tensors import load_tensors, save_tensors

FORMAT = 2
"""Of `run.json` and `pictures.jsonl`."""
CHECKPOINT_FORMAT = 1

CLASSIFIER = "classifier"
"""The folder of a localiser's own copy of its classifier."""
_OVERWRITTEN = (CONFIG, WEIGHTS, CLASSIFIER, "checkpoint.safetensors", "metrics.jsonl", "report.html", "stages")


class RunFolder:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self.recipe = path, recipe
        self.description, self.checkpoint = path / "run.json", path / "checkpoint.safetensors"
        self._metrics, self._pictures = path / "metrics.jsonl", path / "pictures.jsonl"

    def model(self, stage: Stage) -> Path:
        """Where a stage leaves its weights. The last one's are the run's, so the folder itself is a model."""
        return self.path if stage == self.recipe.stages[-1] else self.path / "stages" / stage.name

    def is_finished(self, stage: Stage) -> bool:
        return (self.model(stage) / CONFIG).is_file()

    def finished(self) -> list[Stage]:
        return list(filter(self.is_finished, self.recipe.stages))

    def stages_done(self) -> int:
        """Up to the last finished one. The folders of those before it may have been deleted."""
        stages = self.recipe.stages
        done = max((number for number, stage in enumerate(stages, 1) if self.is_finished(stage)), default=0)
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
        kept.mkdir(exist_ok=True)
        for name in (WEIGHTS, CONFIG):
            with replacing(kept / name) as temporary:
                shutil.copyfile(self.model(stage) / name, temporary)

    def survey(self) -> Survey | None:
        """That of the work which the folder holds, if any."""
        if not (stored := self._stored()):
            return None
        with _reading(self._pictures):
            is_first_format = stored["format"] == 1
            absent = is_first_format and not self._pictures.exists()
            lines = [] if absent else list(map(json.loads, self._pictures.read_bytes().splitlines()))
            return Survey(
                Reading.from_record(stored["reading"]),
                {line["path"]: Content(bytes.fromhex(line["sha256"]), line["stamp"]) for line in lines},
                {line["path"]: line["copies"] for line in lines if line["copies"] is not None},
                is_first_format,
            )

    def check(self, pictures: Pictures, seed: int) -> Record | None:
        """The description of the work that the folder holds, if any. Work of another kind is refused."""
        if not (stored := self._stored()):
            return None
        with _reading(self.description):
            differences = _differences(stored, json.loads(json.dumps(self._describe(pictures, seed))))
        if changed := self._changed(pictures):
            differences.append(f"the content of {len(changed):,} of its pictures has changed, such as {changed[0]}")
        if differences:
            raise RunError(
                f"{self.path} holds another run: {'; '.join(differences)}. Repeat its command, or choose another --out."
            )
        return stored

    def claim(self, pictures: Pictures, seed: int) -> Colours:
        """Begin this run in the folder, or take it up again. The colours are measured once, and then kept."""
        stored = self.check(pictures, seed)
        colours = Colours(**stored["colours"]) if stored else measure_colours(pictures)
        if not stored:
            description = self._describe(pictures, seed) | {"colours": asdict(colours)}
            write_text(self.description, json.dumps(description, indent=2) + "\n")
            write_text(self._metrics, "")
        write_lines(self._pictures, _lines(pictures))
        return colours

    def _stored(self) -> Record | None:
        if not self.description.is_file():
            require_free(self.path, "train", (*_OVERWRITTEN, self._pictures.name))
            return None
        with _reading(self.description):
            stored = json.loads(self.description.read_bytes())
            if stored["format"] > FORMAT:
                raise RunError(f"A later vggzoo began {self.path}. Upgrade vggzoo, or choose another --out.")
        if not (self.checkpoint.is_file() or any(self.path.glob(CONFIG)) or any(self.path.glob(f"stages/*/{CONFIG}"))):
            return None  # nothing was saved, so nothing is lost by starting afresh
        return {"reading": UNRECORDED.record()} | stored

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
        return {"format": FORMAT, "recipe": asdict(self.recipe), "seed": seed, **data}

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


def _lines(pictures: Pictures) -> Iterator[Record]:
    val, copies = {sample.path for sample in pictures.val}, pictures.survey.copies
    for path, (sha256, stamp) in pictures.survey.contents.items():
        split = "val" if path in val else "train"
        yield {"path": path, "split": split, "copies": copies.get(path), "sha256": sha256.hex(), "stamp": stamp}


def _differences(old: Record, new: Record) -> list[str]:
    """A key that recipes have gained since the `old` run began had its default there."""
    defaults = json.loads(json.dumps(asdict(Stage(""))))
    before, now = ({stage["name"]: defaults | stage for stage in run["recipe"]["stages"]} for run in (old, new))
    if list(before) != list(now):
        return [f"its stages were {', '.join(before)}, and are now {', '.join(now)}"]
    pairs = [(f"{name}.{key}", before[name][key], value) for name in now for key, value in now[name].items()]
    pairs += [
        ("the seed", old["seed"], new["seed"]),
        ("the pixel range", old["reading"]["ranges"], new["reading"]["ranges"]),
    ]
    found = [f"{name} was {was}, and is now {value}" for name, was, value in pairs if was != value]
    if old["data"] != new["data"]:
        was, are = ("{train} training and {val} validation pictures".format(**run["data"]) for run in (old, new))
        found.append(f"the data's files or labels have changed (it had {was}, and has {are})")
    return found
