"""Writes `project/`, a user's folder as release 0.1.0 (commit f3000c1) left it, and that release's answers about it.

tests/test_promises.py reads them. They stand for what users have stored, so a failing test is no reason to write them
again. To add to them, run this script from the root of a checkout of that commit:

    PYTHONPATH=.:plugins:recipes python path/to/write.py

The release stores absolute paths, so the script works in /home/user/project, which it creates and removes.
"""

import io
import json
import os
import shutil
import signal
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image
from typer.main import get_command

HERE = Path(__file__).resolve().parent
PROJECT = Path("/home/user/project")
EXACT = "--device cpu --precision fp32"
CLASSES = ("bars", "dots", "rows")

MODEL = """\
format = 1
model = "vgg_tiny"
init = "kaiming"
standardise = true
short_side = 240
batch = 8
steps = 48
dropout = 0.0
schedule = "cosine"
learning_rate = 0.03
validate_every = 100
"""

# All that a checkpoint holds: momentum, an average, batch norm and a plateau, which has waited once when the run stops
# and drops the rate after it. There is no dropout, since torch's masks for a seed differ between its builds.
CHAIN = """\
format = 1
model = "vgg_tiny"
init = "kaiming"
standardise = true
batch = 4
dropout = 0.0

[stages.first]
steps = 2

[stages.second]
start = "previous"
short_side = [224, 288]
mixup = 0.2
label_smoothing = 0.1
average = 0.9
patience = 2
min_gain = 1
steps = 18
"""

EVERY_KEY = """\
format = 1
model = "vgg_b_repro"
objects = "all"
batch = 64

[stages.defaults]

[stages.changed]
model = "vgg_e_repro"
start = "shallower"
init = "glorot"
short_side = [256, 512]
flip = false
colour_shift = 0.2
standardise = true
batch = 32
learning_rate = 1e-3
momentum = 0.8
weight_decay = 1e-4
dropout = 0.25
label_smoothing = 0.1
mixup = 0.4
average = 0.99
epochs = 2.5
schedule = "fixed"
warmup = 0.05
patience = 5
min_gain = 0.01
drops = 2
drop_at = [0.3, 0.6]
validate_every = 0.5

[stages.boxes]
start = "previous"
tune = "fc"
regress = "per-class"
short_side = 384
steps = 100
"""


def draw(path, label, random, deep):
    """A patch of the class's pattern on a plain ground: RGB, or 12-bit grey in a 16-bit file. Returns its box."""
    width, height = random.choice([32, 40, 48], 2)
    left, top = random.integers(0, 10, 2)
    right, bottom = width - random.integers(1, 10), height - random.integers(1, 10)
    y, x = np.mgrid[:height, :width] // 2 % 2
    lit = np.zeros((height, width), int)
    lit[top:bottom, left:right] = {"bars": x, "dots": x & y, "rows": y}[label][top:bottom, left:right]
    colours = np.array([random.integers(0, 90, 3), random.integers(160, 256, 3)])
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((16 * colours[lit, 0] + 5).astype(np.uint16) if deep else colours[lit].astype(np.uint8)).save(path)
    return f"{left},{top},{right - 1},{bottom - 1}"


def draw_pictures():
    random, rows = np.random.default_rng(0), ["path,label,xmin,ymin,xmax,ymax"]
    for label in CLASSES:
        for index in range(6):
            path = Path("photos", label, f"{index}.png")
            rows.append(f"{path},{label},{draw(path, label, random, deep=index >= 4)}")
        for index in range(2):  # the release may hold out a picture and train on its copy
            shutil.copy(f"photos/{label}/{index}.png", f"photos/{label}/copy-{index}.png")
        draw(Path("new", f"{label}.png"), label, random, deep=False)
        draw(Path("new", f"{label}-12-bit.png"), label, random, deep=True)
    Path("boxes.csv").write_text("\n".join(rows) + "\n")


def run(command):
    """The JSON objects that a command prints."""
    from vggzoo.cli.main import main

    with redirect_stdout(io.StringIO()) as printed:
        try:
            main(f"{command} {EXACT}".split())
        except SystemExit as stopped:
            if stopped.code:
                raise
    return [json.loads(line) for line in printed.getvalue().splitlines() if line.startswith("{")]


def stop_the_chain(out, step):
    from vggzoo.data.datasets import open_dataset
    from vggzoo.training.pictures import choose_pictures
    from vggzoo.training.recipe_file import read_recipe
    from vggzoo.training.run import train
    from vggzoo.training.session import Listener, Machine, Stopped

    class Stopper(Listener):
        def recorded(self, record):
            if (record["stage"], record["step"]) == ("second", step - 1):  # it is noticed after the next step
                signal.raise_signal(signal.SIGTERM)

    pictures = choose_pictures(open_dataset("photos"), seed=0)
    with suppress(Stopped):
        train(read_recipe("chain.toml"), pictures, out, machine=Machine("cpu", "fp32", 1), listener=Stopper())


def flags(command, words=()):
    """Each command's flags. One that takes a value ends in `=`."""
    if hasattr(command, "commands"):
        return {key: own for name, sub in command.commands.items() for key, own in flags(sub, (*words, name)).items()}
    options = [option for option in command.params if option.param_type_name == "option"]
    return {" ".join(words): [name + "=" * (not o.is_flag) for o in options for name in (*o.opts, *o.secondary_opts)]}


def use_the_release():
    import timm
    import torch

    import vggzoo
    from vggzoo.cli.main import app
    from vggzoo.data.images import read_image
    from vggzoo.localisation.localiser import Localiser
    from vggzoo.training.recipe_file import read_recipe

    torch.set_num_threads(2)  # a resumed run repeats an unbroken one only with the same threads
    draw_pictures()
    for name, text in {"model": MODEL, "chain": CHAIN, "every-key": EVERY_KEY}.items():
        Path(f"{name}.toml").write_text(text)
    run("train model.toml photos --out runs/model --workers 1")
    run("extract photos --svm --model runs/model --scales 224,256 --out runs/svm")
    run("evaluate photos --model runs/model --out runs/evaluation")
    run("train localise boxes.csv --model runs/model --set batch=4 --set steps=8 --out runs/finder --workers 1")
    run("train chain.toml photos --out unbroken --workers 1")
    stop_the_chain(Path("runs/stopped"), step=12)

    new = sorted(Path("new").iterdir())
    pipeline = vggzoo.load_classifier("runs/svm", device="cpu", precision="fp32")
    model = timm.create_model("local-dir:runs/model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        logits = model(torch.stack([transform(read_image(f"new/{label}.png")) for label in CLASSES]))
    localiser = Localiser(["runs/finder"], device="cpu", precision="fp32")
    recipes = ("every-key.toml", "ilsvrc", "ilsvrc-glorot", "modern", "finetune", "localise")
    commands = (
        "predict new --run runs/svm --json",
        "predict new --model runs/model --json",
        "predict new --model runs/model --views single-crop --json",
        "localise new --run runs/finder --json",
        "localise boxes.csv --run runs/finder --views single-crop --json",
    )
    return {
        **{command: run(command) for command in commands},
        "unbroken": run("predict new --model unbroken --json"),
        "load_classifier": {"labels": pipeline.predict(new), "margins": pipeline.decision_function(new)},
        "local-dir": logits,
        "Localiser": [[guess._asdict() for guess in found.guesses] for found in localiser(new)],
        "recipes": {name: asdict(read_recipe(name)) for name in recipes},
        "flags": flags(get_command(app)),
    }


def main():
    os.environ["VGGZOO_CACHE"] = "off"
    sys.path[:] = [os.path.realpath(entry) for entry in (HERE.parent / "plugin", *sys.path)]
    from vggzoo.features import classifier

    if classifier.FORMAT != 1:
        sys.exit(f"{classifier.__file__} is not the release's. Set PYTHONPATH to a checkout of commit f3000c1.")
    if PROJECT.exists():
        sys.exit(f"{PROJECT} exists already. Move it away while this script runs.")
    created = [folder for folder in PROJECT.parents if not folder.exists()]
    PROJECT.mkdir(parents=True)
    try:
        os.chdir(PROJECT)
        answers = use_the_release()
        for name in ("project", "unbroken"):
            shutil.rmtree(HERE / name, ignore_errors=True)
        left_out = shutil.ignore_patterns("report.html", "*.lock", "unbroken", "new-*", "boxes-*")
        shutil.copytree(PROJECT, HERE / "project", ignore=left_out)
        (HERE / "unbroken").mkdir()
        for name in ("model.safetensors", "metrics.jsonl"):
            shutil.copy(PROJECT / "unbroken" / name, HERE / "unbroken")
        lines = (f"{json.dumps(key)}: {json.dumps(own, default=lambda a: a.tolist())}" for key, own in answers.items())
        (HERE / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    finally:
        os.chdir(HERE)
        shutil.rmtree(PROJECT)
        for folder in created:
            folder.rmdir()


if __name__ == "__main__":
    main()
