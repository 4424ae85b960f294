"""The package as users get it: built from its sdist, installed outside the checkout, beside an outside plugin."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import numpy
import pytest
import torch
from packaging.requirements import Requirement
from PIL import Image
from safetensors.torch import load_file

from tests.examples import ROOT, examples
from tests.stand_in_hub import StandInHub

BARE_CALL = """
import sys, timm, torch
from safetensors.torch import save_file
model = timm.create_model(sys.argv[1], pretrained=True).eval()
save_file({"logits": model(torch.linspace(-2, 2, 3 * 64 * 64).view(1, 3, 64, 64))}, "logits.safetensors")
"""


class Installation:
    """A virtual environment with its own copy of our wheels, which borrows every dependency from this one."""

    def __init__(self, folder, *projects):
        self.folder = folder
        venv.create(folder / "venv", symlinks=os.name != "nt")
        paths = sysconfig.get_paths("venv", {"base": folder / "venv", "platbase": folder / "venv"})
        self.scripts, self.packages = Path(paths["scripts"]), Path(paths["purelib"])
        for project in projects:
            self.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", project)
        pip = [sys.executable, "-m", "pip", "--python", folder / "venv"]
        self.run(*pip, "install", "--no-deps", "--no-index", *folder.glob("dist/*.whl"))
        # Python runs no .pth file in a folder that is added this way, so an editable vggzoo there stays unseen.
        (self.packages / "borrowed.pth").write_text("\n".join(map(sysconfig.get_path, ("purelib", "platlib"))))

    def run(self, program, *arguments, **variables):
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VGGZOO_NO_AUTOLOAD")
        }
        command = [self.scripts / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=inherited | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done


def documented_plugin(folder):
    """The package of docs/plugins.md, whose every example begins by naming its file."""
    for block in examples("docs/plugins.md", "(?:python|toml)"):
        heading, _, content = block.lstrip().partition("\n")
        file = folder / heading.removeprefix("# ")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content, encoding="utf-8")
    return folder


def leftovers(folder, names):
    """What a fresh clone would not have."""
    at_the_top = (".*", "build", "dist", "runs", "venv") if Path(folder) == ROOT else ()
    return shutil.ignore_patterns("*.egg-info", "__pycache__", *at_the_top)(folder, names)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    sources = tmp_path_factory.mktemp("sources")
    shutil.copytree(ROOT, sources / "vggzoo", ignore=leftovers)
    return Installation(tmp_path_factory.mktemp("user"), sources / "vggzoo", documented_plugin(sources / "plugin"))


@torch.no_grad()
def test_the_bare_timm_call_gives_d_from_the_hub_and_e_from_the_stand_in(installed, net_d, tmp_path):
    expected = net_d(torch.linspace(-2, 2, 3 * 64 * 64).view(1, 3, 64, 64))
    with StandInHub(tmp_path / "hub") as hub:
        hub.commit_timm_vgg("timm/vgg19.tv_in1k", net_d)  # an E that computes what D does
        for name, variables in ("vgg_d_repro", {}), ("vgg_e_repro", hub.environment):
            installed.run("python", "-c", BARE_CALL, name, **variables)
            logits = load_file(installed.folder / "logits.safetensors")["logits"]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_the_start_up_file_loads_two_small_modules_and_can_be_turned_off(installed):
    program = "import sys; print(*(module.__file__ for name, module in sys.modules.items() if 'vggzoo' in name))"
    files = {installed.packages / "vggzoo" / name for name in ("__init__.py", "autoload.py")}
    assert set(map(Path, installed.run("python", "-c", program).stdout.split())) == files
    assert not installed.run("python", "-c", program, VGGZOO_NO_AUTOLOAD="1").stdout.strip()


def test_the_start_up_file_is_silent_once_the_package_is_gone(tmp_path):
    shutil.copy(ROOT / "vggzoo.pth", tmp_path)
    program = f"import site; site.addsitedir({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-I", "-S", "-c", program], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_the_main_job_runs_on_the_built_in_sample(installed, net_d):
    installed.run("vggzoo", "extract", "--svm", "--out", "sample")
    results = json.loads((installed.folder / "sample/results.json").read_text(encoding="utf-8"))
    assert results["metrics"]["accuracy"] > 0.7
    assert (installed.folder / "sample/report.html").is_file()


def test_an_outside_plugin_appears_in_timm_models_train_and_extract(installed):
    listed = installed.run("python", "-c", "import timm; print(*timm.list_models('vgg_*', include_tags=True))")
    assert {"vgg_slim", "vgg_d_repro.birds"} < set(listed.stdout.split()) and not listed.stderr
    nets = {net["name"]: net for net in json.loads(installed.run("vggzoo", "models", "--json").stdout)}
    assert nets["vgg_slim"]["plugin"] == "birds"
    assert [weights["tag"] for weights in nets["vgg_d_repro"]["weights"]] == ["tv_in1k", "birds"]

    for label in "red", "blue":
        (installed.folder / "photos" / label).mkdir(parents=True)
        for index in range(6):
            Image.new("RGB", (60 + index, 50), label).save(installed.folder / "photos" / label / f"{index}.png")
    installed.run("vggzoo", "train", "slim", "photos", "--set", "tune=fc8", "--out", "trained")
    config = json.loads((installed.folder / "trained/config.json").read_text(encoding="utf-8"))
    assert (config["architecture"], config["label_names"]) == ("vgg_slim", ["blue", "red"])
    installed.run("vggzoo", "extract", "photos", "--model", "trained", "--out", "described")
    assert numpy.load(installed.folder / "described/features.npy").shape == (12, 256)


def test_no_pillow_heif_with_the_known_holes_of_its_libheif_is_accepted():
    needed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [heif] = (one.specifier for one in needed if one.name == "pillow-heif")
    assert list(heif.filter(["1.6.9", "1.7"])) == ["1.7"]
