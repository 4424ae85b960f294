"""A run's folder: what the run is, its checkpoint, its metrics, and the model that each stage leaves."""

import json
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from vggzoo.errors import RunError
from vggzoo.files import write_text
from vggzoo.training.colours import Colours, measure_colours
from vggzoo.training.pictures import Pictures
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.weights.hub import CONFIG, WEIGHTS
from vggzoo.weights.tensors import load_tensors, save_tensors

FORMAT = 1
Record = dict[str, Any]

_OVERWRITTEN = (CONFIG, WEIGHTS, "checkpoint.safetensors", "metrics.jsonl", "report.html", "stages")


class RunFolder:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self._recipe = path, recipe
        self.description, self.checkpoint = path / "run.json", path / "checkpoint.safetensors"
        self._metrics = path / "metrics.jsonl"

    def model(self, stage: Stage) -> Path:
        """Where a stage leaves its weights. The last one's are the run's, so the folder itself is a model."""
        return self.path if stage == self._recipe.stages[-1] else self.path / "stages" / stage.name

    def is_finished(self, stage: Stage) -> bool:
        return (self.model(stage) / CONFIG).is_file()

    def stages_done(self) -> int:
        """Up to the last finished one. The folders of those before it may have been deleted."""
        stages = self._recipe.stages
        done = max((number for number, stage in enumerate(stages, 1) if self.is_finished(stage)), default=0)
        for before, stage in pairwise(stages[done:]):
            if self.load_checkpoint(stage):
                raise RunError(f"Stage {stage.name} cannot resume without {self.model(before)}. Put that folder back.")
        return done

    def check(self, pictures: Pictures, seed: int) -> Record | None:
        """The description of the work that the folder holds, if any. Work of another kind is refused."""
        if not self.description.is_file():
            if any((self.path / name).exists() for name in _OVERWRITTEN):
                raise RunError(f"{self.path} holds the results of something else. Choose another --out.")
            return None
        try:
            stored = json.loads(self.description.read_bytes())
            if stored["format"] != FORMAT:
                raise RunError(f"Another version of vggzoo began {self.path}. Use that one, or choose another --out.")
            differences = _differences(stored, json.loads(json.dumps(self._describe(pictures, seed))))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise RunError(
                f"Cannot read {self.description} ({error!r}). Restore it, or choose another --out."
            ) from error
        if not (self.checkpoint.is_file() or any(self.path.glob(CONFIG)) or any(self.path.glob(f"stages/*/{CONFIG}"))):
            return None  # nothing was saved, so nothing is lost by starting afresh
        if differences:
            raise RunError(
                f"{self.path} holds another run: {'; '.join(differences)}. Repeat its command, or choose another --out."
            )
        return stored

    def claim(self, pictures: Pictures, seed: int) -> Colours:
        """Begin this run in the folder, or take it up again. The colours are measured once, and then kept."""
        if stored := self.check(pictures, seed):
            return Colours(**stored["colours"])
        colours = measure_colours(pictures)
        description = self._describe(pictures, seed) | {"colours": asdict(colours)}
        write_text(self.description, json.dumps(description, indent=2) + "\n")
        write_text(self._metrics, "")
        return colours

    def _describe(self, pictures: Pictures, seed: int) -> Record:
        return {"format": FORMAT, "recipe": asdict(self._recipe), "seed": seed, "data": pictures.summary()}

    def save_checkpoint(self, stage: Stage, tensors: dict[str, Tensor], position: Record) -> None:
        facts = {"format": str(FORMAT), "stage": stage.name, "position": json.dumps(position)}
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


def _differences(old: Record, new: Record) -> list[str]:
    before, now = ({stage["name"]: stage for stage in run["recipe"]["stages"]} for run in (old, new))
    if list(before) != list(now):
        return [f"its stages were {', '.join(before)}, and are now {', '.join(now)}"]
    pairs = [(f"{name}.{key}", before[name].get(key), value) for name in now for key, value in now[name].items()]
    pairs += [("the seed", old["seed"], new["seed"])]
    found = [f"{name} was {was}, and is now {value}" for name, was, value in pairs if was != value]
    if old["data"] != new["data"]:
        was, are = ("{train} training and {val} validation pictures".format(**run["data"]) for run in (old, new))
        found.append(f"the data's files or labels have changed (it had {was}, and has {are})")
    return found
