"""`vggzoo weights import | export | push`"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from vggzoo.cli.terminal import note, say
from vggzoo.errors import SettingError

weights = Typer(help="Bring weights in from other frameworks, export them, or publish them.", no_args_is_help=True)

Model = Annotated[str, Argument(help="A timm model name, hf-hub:owner/repo, or a model folder.")]
Origin = Annotated[str | None, Option(help="Who trained the weights, and on what.")]
Licence = Annotated[str | None, Option(help="Their licence, best as the Hub spells it: cc-by-4.0, mit.")]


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
    from vggzoo.files import exclusive
    from vggzoo.registry import zoo
    from vggzoo.weights.convert import convert
    from vggzoo.weights.folder import save_folder, short_side_of
    from vggzoo.weights.hub import CONFIG, WEIGHTS
    from vggzoo.weights.releases import UNKNOWN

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
    from vggzoo.registry import load_model
    from vggzoo.weights.export import export_onnx

    if out.suffix != ".onnx":
        raise SettingError(f"The only format is ONNX, so --out must end in .onnx, unlike {out}.")
    if out.is_file() and not overwrite:
        raise SettingError(f"{out} exists already. Choose another --out, or add --overwrite.")
    export_onnx(load_model(model), out, layers=layer, normalise=normalise)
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
    from vggzoo.registry import load_model
    from vggzoo.weights.folder import read_config
    from vggzoo.weights.loading import folder_of
    from vggzoo.weights.push import push

    folder = folder_of(model)
    notes = read_config(folder).get("vggzoo", {}) if folder else {}
    address = push(load_model(folder or model), repo, notes=notes, origin=origin, licence=licence, public=public)
    say(f"{address}: load it with --model hf-hub:{repo}")
