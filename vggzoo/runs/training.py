"""What the run that trained a model records of its pictures, for commands that score the model again without torch."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vggzoo.errors import RunError
from vggzoo.models.load import resolve
from vggzoo.runs.results import Record
from vggzoo.weights.hub import CONFIG

FORMAT = 3
"""Of a training run's `run.json`, `pictures.jsonl` and `validation.json`."""
DESCRIPTION, PICTURES = "run.json", "pictures.jsonl"


def pictures_of(model: str) -> Iterator[Record]:
    """The lines of its run's `pictures.jsonl`."""
    file = _run_of(model) / PICTURES
    try:
        with file.open("rb") as lines:
            yield from map(json.loads, lines)
    except (OSError, ValueError) as error:
        raise RunError(
            f"The record of the pictures that {model} held out, {file}, is missing or damaged. Restore it or, if "
            "vggzoo 0.1.0 began the run, repeat its `vggzoo train` command, which writes it."
        ) from error


def _run_of(model: str) -> Path:
    """The model's own folder or, for a stage's model or a localiser's classifier, one above it."""
    if folder := resolve(model).folder:
        for run in (folder, *folder.resolve().parents[:2]):
            with suppress(OSError, ValueError, LookupError, TypeError):
                config, stored = (json.loads(file.read_bytes()) for file in (folder / CONFIG, run / DESCRIPTION))
                if stored["format"] > FORMAT:
                    raise RunError(f"A later vggzoo wrote {run}. Upgrade vggzoo to read it.")
                if config["vggzoo"]["recipe"]["data"] == stored["data"]:
                    return run
    raise RunError(
        f"For those that `vggzoo train` held out, --model needs its run's {DESCRIPTION} and {PICTURES} beside it, "
        f"which {model} lacks."
    )
