"""`vggzoo models`, and `vggzoo weights import | export | push`"""

import json
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from vggzoo.cli.terminal import note, say
from vggzoo.errors import SettingError

weights = Typer(help="Bring weights in from other frameworks, export them, or publish them.", no_args_is_help=True)

Model = Annotated[str, Argument(help="A timm model name, hf-hub:owner/repo, or a model folder.")]
Origin = Annotated[str | None, Option(help="Who trained the weights, and on what.")]
Licence = Annotated[str | None, Option(help="Their licence, best as the Hub spells it: cc-by-4.0, mit.")]


def models(as_json: Annotated[bool, Option("--json", help="Print one JSON list.")] = False) -> None:
    """List the nets and their weights, with origin and licence."""
    from vggzoo.models.registry import BUILT_IN, zoo

    if any(zoo().plugin_of(spec) != BUILT_IN.name for spec in zoo().nets.values()):
        import_module("timm")  # slow, but only timm can tell whether an outside net's name is free
    nets = [(spec, zoo().plugin_of(spec), zoo().weights_of(name)) for name, spec in zoo().nets.items()]
    if as_json:
        records = [
            asdict(spec) | {"plugin": plugin, "weights": [{"name": each.name} | asdict(each) for each in offered]}
            for spec, plugin, offered in nets
        ]
        print(json.dumps(records, default=str))
        return
    for spec, plugin, offered in nets:
        say(f"{spec.name:<18} {spec.description}" + ("" if plugin == BUILT_IN.name else f" [plugin {plugin}]"))
        for weights in offered:
            say(f"  .{weights.tag:<15} {weights.origin}. Licence: {weights.licence}.")
        if not offered:
            say(f"{'':<18} No weights.")


@weights.command("import")
def import_(
    file: Annotated[Path, Argument(help="A Caffe, Keras, torchvision or timm weights file.")],
    out: Annotated[Path, Option(help="The model folder to write.")],
    origin: Origin = None,
    licence: Licence = None,
    preprocessing: Annotated[
        Literal["caffe", "torchvision"] | None,
        Option(help="The input that they were trained on. Default: caffe for Caffe and Keras, else torchvision."),
    ] = None,
    pooling: Annotated[
        Literal["up", "down"] | None, Option(help="How pooled sizes round. Default: up for Caffe, else down.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that is already in the folder.")] = False,
) -> None:
    """Turn another framework's file into a folder for --model."""
    from vggzoo.convert.importing import UNKNOWN, convert
    from vggzoo.files import exclusive
    from vggzoo.models.registry import zoo
    from vggzoo.weights.folder import save_folder, short_side_of
    from vggzoo.weights.hub import CONFIG, WEIGHTS

    if not overwrite and (taken := [name for name in (CONFIG, WEIGHTS) if (out / name).exists()]):
        raise SettingError(f"{out} already holds a {taken[0]}. Choose another --out, or add --overwrite.")
    caffe_input = None if preprocessing is None else preprocessing == "caffe"
    round_up = None if pooling is None else pooling == "up"
    model = convert(file, zoo().nets.values(), caffe_input=caffe_input, round_up=round_up)
    config = model.pretrained_cfg
    origin, licence = origin or config["description"], licence or config["license"]
    with exclusive(out):
        save_folder(model, out, origin=origin, licence=licence)
    say(f"{out}: {config['architecture']}, {model.num_classes} classes")
    say(f"Origin: {origin}")
    say(f"Licence: {licence}")
    mean, std = (", ".join(f"{255 * value:g}" for value in config[key]) for key in ("mean", "std"))
    say(f"Input: RGB in 0–255, minus ({mean}), divided by ({std}), at a short side of {short_side_of(model)}")
    say(f"Pooling: rounds {'up' if model.features[-1].ceil_mode else 'down'}")
    if licence == UNKNOWN:
        note("The file is no release that vggzoo knows. If you know where it is from, give --origin and --licence.")


@weights.command()
def export(
    model: Model,
    out: Annotated[Path, Option(help="The ONNX file to write.")],
    layer: Annotated[list[str] | None, Option(help="An output, such as relu7; repeatable. Default: fc8.")] = None,
    normalise: Annotated[bool, Option("--normalise", help="Take RGB in 0-1, and normalise it inside.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is already there.")] = False,
) -> None:
    """Write a model as ONNX, with free batch and image size."""
    from vggzoo.convert.onnx import export_onnx
    from vggzoo.models.load import in_trunk, load_model, load_trunk

    if out.suffix != ".onnx":
        raise SettingError(f"The only format is ONNX, so --out must end in .onnx, unlike {out}.")
    if out.is_file() and not overwrite:
        raise SettingError(f"{out} exists already. Choose another --out, or add --overwrite.")
    load = load_trunk if layer and all(map(in_trunk, layer)) else load_model
    export_onnx(load(model), out, layers=layer, normalise=normalise)
    say(f"{out}: takes {'RGB in 0–1' if normalise else 'RGB normalised by the mean and std in its metadata'}")


@weights.command()
def push(
    model: Model,
    repo: Annotated[str, Argument(metavar="OWNER/REPO", help="The Hub repository, created if need be.")],
    public: Annotated[bool, Option("--public", help="Make a new repository public. It is private otherwise.")] = False,
    origin: Origin = None,
    licence: Licence = None,
) -> None:
    """Upload weights, config and a model card to the Hugging Face Hub. Run `hf auth login` first."""
    from vggzoo.convert.push import push
    from vggzoo.models.load import load_model, resolve
    from vggzoo.weights.folder import read_config

    folder = resolve(model).fetch_folder()
    notes = read_config(folder).get("vggzoo", {}) if folder else {}
    address = push(load_model(folder or model), repo, notes=notes, origin=origin, licence=licence, public=public)
    say(f"{address}: load it with --model hf-hub:{repo}")
