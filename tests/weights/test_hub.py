"""The Hub both ways, against the stand-in."""

import subprocess
import sys
import time
from email.utils import formatdate

import pytest
import timm
import torch
from huggingface_hub import ModelCard, constants
from narrow_nets import seeded
from safetensors.torch import load_file, save_file

from vggzoo.errors import WeightsError
from vggzoo.models.load import load_model
from vggzoo.weights.folder import save_folder

X = torch.linspace(-2, 2, 3 * 70 * 90).view(1, 3, 70, 90)

FRESH_PROCESS = """
import sys, timm, torch, vggzoo
from safetensors.torch import save_file
model = timm.create_model("hf-hub:me/birds", pretrained=True).eval()
save_file({"logits": model(torch.linspace(-2, 2, 3 * 70 * 90).view(1, 3, 70, 90))}, sys.argv[1])
print(*(model.pretrained_cfg[key] for key in ("label_names", "mean", "license", "description")))
"""


def test_a_pushed_model_loads_in_a_fresh_process(hub, vggzoo_cli, tmp_path):
    model, folder = seeded("vgg_narrow_d_bn", num_classes=2, ceil_pooling=True), tmp_path / "run"
    recipe = {"stages": [{"momentum": 0.9, "model": str(tmp_path / "start")}]}
    facts = {"recipe": recipe, "metrics": {"top1_error": 0.25}, "mean": [0.5, 0.5, 0.25]}
    save_folder(model, folder, origin="Birds <b>|</b>", licence="cc-by-4.0", class_names=["tit", "wren"], **facts)
    (folder / "private notes.txt").write_text("not for the Hub")
    assert vggzoo_cli("weights", "push", folder, "me/birds").status == 0

    assert sorted(hub.files("me/birds")) == ["README.md", "config.json", "model.safetensors"]
    assert hub.private == {"me/birds"}
    card = ModelCard(hub.files("me/birds")["README.md"].read_text(encoding="utf-8"))
    assert card.data.license == "cc-by-4.0"
    for row in r"| Origin | Birds \<b\>\|\</b\> |", "| top1_error | 0.25 |", "| stages.1.momentum | 0.9 |":
        assert row in card.text
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in hub.files("me/birds").values())

    result = tmp_path / "result.safetensors"
    said = subprocess.check_output([sys.executable, "-c", FRESH_PROCESS, result], text=True)
    assert said.strip() == "['tit', 'wren'] [0.5, 0.5, 0.25] cc-by-4.0 Birds <b>|</b>"
    torch.testing.assert_close(load_file(result)["logits"], model(X))


def test_a_second_push_is_seen_and_the_first_can_be_pinned(hub, vggzoo_cli, tmp_path):
    for seed in 0, 1:
        save_folder(seeded("vgg_narrow_a", seed), tmp_path / "run", origin="Mine", licence="Ask me first")
        assert vggzoo_cli("weights", "push", tmp_path / "run", "me/net", "--public").status == 0
        torch.testing.assert_close(load_model("hf-hub:me/net")(X), seeded("vgg_narrow_a", seed)(X))
    assert not hub.private
    assert "license: other" in hub.files("me/net")["README.md"].read_text(encoding="utf-8")
    first = list(hub.history["me/net"])[-2]
    torch.testing.assert_close(load_model(f"hf-hub:me/net@{first}")(X), seeded("vgg_narrow_a", 0)(X))


def test_a_push_that_cannot_work_says_why(hub, vggzoo_cli, narrow_model, monkeypatch):
    def refusal(repo):
        outcome = vggzoo_cli("weights", "push", narrow_model, repo)
        assert outcome.status == 2
        return outcome.err

    assert "owner/repo" in refusal("net")
    assert "owner/repo" in refusal("me/my net")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refusal("me/net")
    hub.stop()
    assert f"Cannot reach {hub.url} to upload me/net" in refusal("me/net")


@pytest.mark.parametrize(("licence", "listed"), [("acme-research-1.0", "other"), ("MIT", "mit")])
def test_any_licence_can_be_pushed(licence, listed, hub, vggzoo_cli, narrow_model):
    assert vggzoo_cli("weights", "push", narrow_model, "me/net", "--licence", licence).status == 0
    card = ModelCard(hub.files("me/net")["README.md"].read_text(encoding="utf-8"))
    assert card.data.license == listed
    assert f"| Licence | {licence} |" in card.text
    assert load_model("hf-hub:me/net").pretrained_cfg["license"] == licence


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.mark.filterwarnings("ignore:The Hub is limiting")
@pytest.mark.parametrize(
    ("headers", "expected"),
    [({"Retry-After": "7"}, [7, 7]), ({"RateLimit": '"resolvers";r=0;t=55'}, [55, 55]), ({}, [1, 2])],
)
def test_a_rate_limit_is_waited_out(headers, expected, hub, narrow_model, waits):
    hub.commit_folder("me/net", narrow_model)
    hub.refuse("model.safetensors", 429, headers, times=2)
    torch.testing.assert_close(load_model("hf-hub:me/net")(X), seeded("vgg_narrow_d")(X))
    assert waits == expected

    hub.refuse("HEAD", 429, headers, times=2)
    load_model("hf-hub:me/net")
    assert waits == expected  # the cache has it


@pytest.mark.filterwarnings("ignore:The Hub is limiting")
@pytest.mark.parametrize("step", ["repos/create", "validate-yaml", "/commit/"])
def test_a_push_waits_out_a_rate_limit(step, hub, vggzoo_cli, narrow_model, waits):
    hub.refuse(step, 429, {"Retry-After": formatdate(time.time() + 200, usegmt=True)})
    assert vggzoo_cli("weights", "push", narrow_model, "me/net").status == 0
    assert "model.safetensors" in hub.files("me/net")
    assert len(waits) == 1 and 100 < waits[0] <= 200


@pytest.mark.filterwarnings("ignore:The Hub is limiting")
@pytest.mark.parametrize(
    ("step", "status", "headers", "message", "waited"),
    [
        ("HEAD", 429, {"Retry-After": "3600"}, "429. It is limiting the rate.*in 3600 s", 0),
        ("HEAD", 429, {}, "429. It is limiting the rate.*later", 31),
        ("HEAD", 403, {"X-Error-Code": "GatedRepo"}, "403. The repository is gated", 0),
        ("HEAD", 403, {"X-Error-Message": "Blocked here."}, '403. It says: "Blocked here"', 0),
        ("GET", 403, {}, "403. .*may read it", 0),
    ],
)
def test_a_refused_download_is_reported_as_such(step, status, headers, message, waited, hub, narrow_model, waits):
    hub.commit_folder("me/net", narrow_model)
    hub.refuse(step, status, headers, times=100)
    with pytest.raises(WeightsError, match=message):
        load_model("hf-hub:me/net")
    assert sum(waits) == waited


@pytest.mark.parametrize("step", ["repos/create", "/preupload/", "/commit/"])
def test_a_refused_push_gives_the_hubs_reason(step, hub, vggzoo_cli, narrow_model):
    hub.refuse(step, 403, message="Private repository storage limit reached")
    said = vggzoo_cli("weights", "push", narrow_model, "me/net").err
    assert '403. It says: "Private repository storage limit reached"' in said
    assert "login" not in said


def by_tag(hub_id):
    """As a plugin's weights load."""
    return timm.create_model("vgg_narrow_d", pretrained=True, pretrained_cfg_overlay={"hf_hub_id": hub_id}).eval()


@pytest.mark.parametrize("offline_mode", [False, True])
def test_cached_weights_load_without_the_hub(offline_mode, hub, narrow_model, monkeypatch):
    hub.commit_folder("me/net", narrow_model)
    expected = load_model("hf-hub:me/net")(X)
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline_mode)
    for model in load_model("hf-hub:me/net"), by_tag("me/net"), timm.create_model("hf-hub:me/net", pretrained=True):
        torch.testing.assert_close(model.eval()(X), expected)


def test_a_cached_pinned_commit_asks_the_hub_nothing(hub, narrow_model):
    pinned = f"me/net@{hub.commit_folder('me/net', narrow_model)}"
    by_tag(pinned)
    hub.requests.clear()
    by_tag(pinned)
    assert not hub.requests


@pytest.mark.parametrize("name", ["vgg_d_repro", "vgg_c_repro", "resnet18", "hf-hub:me/net"])
def test_an_unreachable_hub_and_an_empty_cache_give_cause_and_fix(name, hub):
    hub.stop()
    with pytest.raises(WeightsError, match=rf"Cannot reach {hub.url} .* not in the cache .* HF_HOME"):
        load_model(name)


def test_a_truncated_download_is_refused_and_can_be_repeated(hub, narrow_model):
    hub.commit_folder("me/net", narrow_model)
    hub.truncating = True
    with pytest.raises(WeightsError, match=r"download of model\.safetensors from me/net did not finish"):
        load_model("hf-hub:me/net")
    hub.truncating = False
    torch.testing.assert_close(load_model("hf-hub:me/net")(X), seeded("vgg_narrow_d")(X))


def test_deleting_the_damaged_file_that_the_error_names_mends_the_cache(hub, narrow_model):
    hub.commit_folder("me/net", narrow_model)
    by_tag("me/net")
    blob = next(hub.home.rglob("model.safetensors")).resolve()
    blob.write_bytes(blob.read_bytes()[:-100])
    with pytest.raises(WeightsError, match=f"{blob} is cut short"):
        by_tag("me/net")
    blob.unlink()
    torch.testing.assert_close(by_tag("me/net")(X), seeded("vgg_narrow_d")(X))


def test_a_repository_with_other_content_is_refused(hub, narrow_model, tmp_path):
    hub.commit("timm/vgg19.tv_in1k", {"model.safetensors": narrow_model / "model.safetensors"})
    with pytest.raises(WeightsError, match=r"timm/vgg19\.tv_in1k are not for vgg_e_repro"):
        load_model("vgg_e_repro")
    with pytest.raises(WeightsError, match=r"has no config\.json"):
        load_model("hf-hub:timm/vgg19.tv_in1k")
    with pytest.raises(WeightsError, match="no such revision"):
        load_model("hf-hub:timm/vgg19.tv_in1k@v9")


def test_training_a_model_from_the_cache_leaves_the_cache_alone(hub, narrow_model):
    hub.commit_folder("me/net", narrow_model)
    model = load_model("hf-hub:me/net")
    model(X).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.001).step()
    assert not torch.allclose(model(X), seeded("vgg_narrow_d")(X), atol=0.01)
    torch.testing.assert_close(load_model("hf-hub:me/net")(X), seeded("vgg_narrow_d")(X))


def test_one_of_timms_own_models_loads_by_name(hub, tmp_path):
    model = timm.create_model("test_resnet").eval()
    save_file(model.state_dict(), tmp_path / "weights")
    hub.commit(model.pretrained_cfg["hf_hub_id"], {"model.safetensors": tmp_path / "weights"})
    torch.testing.assert_close(load_model("test_resnet")(X), model(X))
