"""Every Python example runs. A page's examples share their variables, and a scratch folder with some pictures."""

import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.examples import ROOT, examples
from tests.stand_in_hub import StandInHub
from vggzoo.models.registry import zoo

PAGES = [str(page.relative_to(ROOT)) for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


def lay_out_pictures():
    for label, sample in {"cats": "china.jpg", "dogs": "flower.jpg"}.items():
        Path("photos", label).mkdir(parents=True)
        picture = Image.fromarray(load_sample_image(sample))
        for index in range(5):
            picture.reduce(4).crop((8 * index, 0, 100 + 8 * index, 90)).save(f"photos/{label}/{index}.jpg")
    picture.reduce(2).save("photo.jpg")
    shutil.copytree("photos", "pets/train")


def provide_models(code, hub, net_d, narrow_model):
    """D is real. Stand-ins serve for other nets' weights, and for the folders and repositories that `code` names."""
    real = Path(constants.HF_HUB_CACHE) / "models--timm--vgg16.tv_in1k"
    (hub.home / "hub").mkdir(parents=True)
    (hub.home / "hub" / real.name).symlink_to(real)
    for repo in {each.source for each in zoo().weights.values() if each.net in code and each.net != "vgg_d_repro"}:
        hub.commit_timm_vgg(repo, net_d)
    for repo in set(re.findall(r'"hf-hub:([^"]+)"', code)):
        hub.commit_folder(repo, narrow_model)
    for folder in set(re.findall(r'"local-dir:([^"]+)"', code)):
        shutil.copytree(narrow_model, folder)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_the_python_examples_run(page, net_d, narrow_model, tmp_path, monkeypatch):
    blocks = examples(page, "python")
    monkeypatch.chdir(tmp_path)
    lay_out_pictures()
    with StandInHub(tmp_path / ".hub") as hub:
        provide_models("".join(blocks), hub, net_d, narrow_model)
        hub.take_over(monkeypatch)
        variables = {"__name__": "__main__", "__file__": str(tmp_path / "example.py")}
        for block in blocks:
            exec(compile(block, ROOT / page, "exec"), variables)
