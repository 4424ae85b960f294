"""Plugins are found in any order of imports, and a bad one harms nobody else."""

import json
import os
import subprocess
import sys
import sysconfig
import warnings
from importlib.metadata import EntryPoint
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import pytest
import timm
import torch
import vggzoo_recipes
from narrow_nets import seeded
from safetensors.torch import save_file

from vggzoo import RecipeFile, Spec, Weights
from vggzoo.models.factory import build
from vggzoo.models.registry import GROUP, zoo
from vggzoo.weights.folder import read_config, save_folder, short_side_of

ROOT = Path(__file__).parent.parent
NET = Spec("vgg_theirs", ((3,),) * 5)


@pytest.fixture
def zoo_with(monkeypatch):
    """The zoo, and its warnings, if these plugins were installed beside the built-in one."""

    def load(**plugins):
        for name, offers in plugins.items():
            monkeypatch.setitem(sys.modules, name, ModuleType(name))
            if offers is not None:
                sys.modules[name].ZOO = offers
        points = [EntryPoint(name, f"{name}:ZOO", GROUP) for name in plugins]
        monkeypatch.setattr("vggzoo.models.registry.entry_points", lambda group: points)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return zoo.__wrapped__(), [str(warning.message) for warning in caught]

    return load


def test_a_plugin_adds_nets_weights_and_recipes_without_changing_a_default(zoo_with):
    weights, recipe = Weights("vgg_d_repro", "mine", "me/d", "Me", "mit"), RecipeFile("mine", Path("mine.toml"))
    zoo, said = zoo_with(aardvark=[NET, weights, recipe])
    assert (zoo.nets["vgg_theirs"], zoo.recipes["mine"], said) == (NET, recipe, [])
    assert [each.tag for each in zoo.weights_of("vgg_d_repro")] == ["tv_in1k", "mine"]


def test_every_built_in_recipe_is_offered():
    files = set(Path(vggzoo_recipes.__file__).parent.glob("*.toml"))
    assert files and files == {recipe.path for recipe in zoo().recipes.values()}


@pytest.mark.parametrize(
    ("name", "offers"),
    [("no_zoo", None), ("no_list", NET), ("no_spec", [NET, "vgg"]), ("no_net", [Weights("vgg_x", "a", "b", "c", "d")])],
)
def test_a_broken_plugin_costs_one_warning_that_names_it(name, offers, zoo_with):
    zoo, said = zoo_with(**{name: offers}, sound=[Spec("vgg_sound", NET.blocks)])
    assert len(said) == 1 and f'"{name}"' in said[0]
    assert {"vgg_sound", "vgg_d_repro"} < zoo.nets.keys() and "vgg_theirs" not in zoo.nets
    assert all(weights.net in zoo.nets for weights in zoo.weights.values())


def test_a_clash_of_names_is_reported_and_the_first_stays(zoo_with):
    zoo, said = zoo_with(late=[Spec("vgg_theirs", NET.blocks, lrn=True)], early=[NET, Spec("vgg_d_repro", NET.blocks)])
    assert said == [
        'The vggzoo plugin "early" offers vgg_d_repro, a name that "built-in" has taken. The first stays.',
        'The vggzoo plugin "late" offers vgg_theirs, a name that "early" has taken. The first stays.',
    ]
    assert zoo.nets["vgg_theirs"] == NET and len(zoo.nets["vgg_d_repro"].blocks[2]) == 3


def test_a_plugins_weights_bring_their_classes_preprocessing_and_pooling(tmp_path):
    trained, file = seeded("vgg_narrow_a", num_classes=2, ceil_pooling=True), tmp_path / "mine.safetensors"
    save_file(trained.state_dict(), file)
    facts = {"mean": (0, 0, 0), "short_side": 384, "ceil_pooling": True, "class_names": ["a", "b"]}
    weights = Weights("vgg_narrow_a", "mine", file, "Me", "mit", **facts)
    config = timm.get_pretrained_cfg("vgg_narrow_a").to_dict() | weights.timm_config() | {"tag": "mine"}
    model = build(zoo().nets["vgg_narrow_a"], [weights], True, pretrained_cfg=config).eval()
    x = torch.linspace(-1, 1, 3 * 45 * 45).view(1, 3, 45, 45)
    assert torch.equal(model(x), trained(x))
    assert (short_side_of(model), model.pretrained_cfg["mean"]) == (384, (0, 0, 0))
    save_folder(model, tmp_path, origin="Me", licence="mit")
    assert read_config(tmp_path)["model_args"]["ceil_pooling"] and read_config(tmp_path)["label_names"] == ["a", "b"]


def test_the_models_command_shows_weights_origin_and_licence(vggzoo_cli):
    lines = vggzoo_cli("models").out.splitlines()
    below = {line.split()[0]: following for line, following in pairwise(lines)}
    assert all(word in below["vgg_d_repro"] for word in (".tv_in1k", "torchvision", "not the paper's", "bsd-3-clause"))
    assert ".derived_tv_in1k Derived from" in below["vgg_c_repro"]
    assert "No weights" in below["vgg_b_5x5_repro"]
    nets = {net["name"]: net for net in json.loads(vggzoo_cli("models", "--json").out)}
    assert nets["vgg_a_lrn_repro"]["weights"][0]["derived"] and nets["vgg_narrow_a"]["plugin"] == "narrow"


def without_start_up_files(program, *paths):
    """Runs Python with -S, which reads no .pth file."""
    paths = [
        *paths,
        ROOT,
        ROOT / "plugins",
        ROOT / "recipes",
        *(sysconfig.get_path(lib) for lib in ("purelib", "platlib")),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    done = subprocess.run([sys.executable, "-S", "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_vggzoo_imports_nothing_else():
    program = "import sys; before = {*sys.modules}; import vggzoo; print(*sorted({*sys.modules} - before))"
    assert without_start_up_files(program).stdout.split() == ["vggzoo", "vggzoo.autoload"]


@pytest.mark.parametrize(
    "imports",
    [
        "import timm; assert not timm.is_model('vgg_e_repro'); import vggzoo_plugins.vgg",
        "import vggzoo, importlib.util; importlib.util.find_spec('timm'); import eager",
        "from vggzoo.models.registry import zoo; zoo(); from vggzoo import Layers",
    ],
    ids=["timm first", "a plugin that imports timm first", "the registry first"],
)
def test_any_order_of_imports_registers_every_sound_plugin(imports, tmp_path):
    (tmp_path / "broken.py").write_text("import timm\nraise SystemExit('no GPU')")
    (tmp_path / "eager.py").write_text(
        "import timm\nfrom vggzoo import Spec\nZOO = [Spec(name, ((3,),) * 5) for name in ('vgg_eager', 'resnet18')]"
    )
    (metadata := tmp_path / "eager-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: eager\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[vggzoo.models]\nbroken = broken:ZOO\neager = eager:ZOO\n")
    report = """
import timm
for name in "vgg_e_repro.tv_in1k", "vgg_eager", "resnet18":
    print(type(timm.create_model(name, device="meta")).__name__)
"""
    done = without_start_up_files(imports + report, tmp_path)
    assert done.stdout.split() == ["VGG", "VGG", "ResNet"]
    broken, clash = (line for line in done.stderr.splitlines() if "UserWarning" in line)
    assert '"broken"' in broken and "no GPU" in broken
    assert '"eager" offers resnet18, a name that timm has taken' in clash
