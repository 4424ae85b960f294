"""Publishes a model on the Hub, with a card that says what it is."""

import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi, ModelCardData

from vggzoo.convert.importing import UNKNOWN, UNKNOWN_ORIGIN
from vggzoo.models.load import public_recipe
from vggzoo.runs.results import worth_showing
from vggzoo.weights.folder import save_folder, short_side_of
from vggzoo.weights.hub import explained, misnamed, patiently, refusal_in

_LICENCE_ID = re.compile(r"[a-z0-9]+([.-][a-z0-9]+)*")


def push(
    model: Any,
    repo: str,
    *,
    notes: Mapping[str, Any],
    origin: str | None = None,
    licence: str | None = None,
    public: bool = False,
) -> str:
    """Upload weights, config and card as one commit, and return the repository's address.

    `notes` may hold the `recipe` and the measured `metrics`. Origin and licence default to the model's own.
    A new repository is private unless `public`.
    """
    if repo.count("/") != 1:
        raise misnamed(repo)
    config = model.pretrained_cfg
    facts = {
        "origin": origin or config.get("description", UNKNOWN_ORIGIN),
        "licence": licence or config.get("license", UNKNOWN),
        "recipe": public_recipe(notes.get("recipe", {})),
        "metrics": notes.get("metrics", {}),
    }
    with TemporaryDirectory() as scratch:
        save_folder(model, scratch, **facts)

        def upload(licence_id: str) -> None:
            (Path(scratch) / "README.md").write_text(_model_card(model, repo, licence_id, facts), encoding="utf-8")
            message = "Upload the model with vggzoo"
            patiently(lambda: hub.upload_folder(repo_id=repo, folder_path=scratch, commit_message=message))

        with explained(repo, "upload"):
            hub = HfApi()
            address = patiently(lambda: hub.create_repo(repo, private=not public, exist_ok=True))
            # The card's header takes only the identifiers that the Hub lists. The licence stands in the text too.
            licence_id = facts["licence"].lower()
            try:
                upload(licence_id if _LICENCE_ID.fullmatch(licence_id) else "other")
            except ValueError as error:
                if not (refusal_in(error) and "license" in str(error)):
                    raise
                upload("other")
    return str(address)


def _model_card(model: Any, repo: str, licence_id: str, facts: Mapping[str, Any]) -> str:
    header = ModelCardData(
        license=licence_id,
        library_name="timm",
        pipeline_tag="image-classification",
        tags=["timm", "vggzoo"],
    )
    config, metrics = model.pretrained_cfg, worth_showing(facts["metrics"] or {}, model.num_classes)
    summary = {
        "Net": config["architecture"],
        "Origin": facts["origin"],
        "Licence": facts["licence"],
        "Classes": model.num_classes,
        "Input": f"RGB in 0–1, minus {_rounded(config['mean'])}, divided by {_rounded(config['std'])}",
        "Resizing": f"{config['interpolation']}, to a short side of {short_side_of(model)}",
    }
    return "\n".join(
        [
            f"---\n{header.to_yaml()}\n---\n# {_text(repo)}\n",
            _table(summary),
            "## Use\n\nInstall vggzoo, which makes its nets known to timm.\n",
            f'```python\nimport timm\n\nmodel = timm.create_model("hf-hub:{repo}", pretrained=True).eval()\n```\n',
            "## Measured\n",
            _table(metrics) if metrics else "No measurement was recorded with these weights.\n",
            "## Recipe\n",
            _table(facts["recipe"]) if facts["recipe"] else "No recipe was recorded with these weights.\n",
        ]
    )


def _table(values: Mapping[str, Any]) -> str:
    return "| | |\n|---|---|\n" + "".join(f"| {_text(key)} | {_text(value)} |\n" for key, value in _flat(values))


def _flat(values: Mapping[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    rows = []
    for key, value in values.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):  # a recipe's stages
            value = dict(enumerate(value, 1))
        rows += _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
    return rows


def _text(value: object) -> str:
    """`value` on one line, with nothing that Markdown would act on. An underscore inside a word is harmless."""
    return re.sub(r"([\\`*<>\[\]|&~$]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))


def _rounded(values: list[float]) -> tuple[float, ...]:
    return tuple(round(value, 6) for value in values)
