"""Models and checkpoints under flipped bits and kills."""

import json
import os
import resource
import shutil
import signal

import pytest
import timm
import torch
from narrow_nets import seeded
from safetensors.torch import save_file

from vggzoo.errors import RunError, WeightsError
from vggzoo.files import exclusive
from vggzoo.models.load import load_model
from vggzoo.training.recipe import read_recipe
from vggzoo.training.store import RunFolder
from vggzoo.weights.folder import save_folder

WHOSE = {"origin": "Mine", "licence": "mit"}
STATE = {
    "weight": torch.arange(6.0).view(2, 3).T,
    "column": torch.ones(1, 4)[:, ::4],
    "half": torch.ones(2, dtype=torch.bfloat16),
    "count": torch.tensor(7),
    "none": torch.ones(0, 2),
}


@pytest.fixture
def run(tmp_path):
    recipe = read_recipe("finetune")
    return RunFolder(tmp_path, recipe), recipe.stages[0]


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_no_flipped_bit_changes_what_a_checkpoint_gives(run):
    folder, stage = run
    folder.save_checkpoint(stage, STATE, {"step": 12})
    whole, refused = folder.checkpoint.read_bytes(), 0
    for data in whole, *(flipped(whole, place) for place in range(len(whole))):
        folder.checkpoint.write_bytes(data)
        try:
            tensors, position = folder.load_checkpoint(stage)
        except RunError as error:
            assert "is damaged" in str(error) and data != whole
            refused += 1
        else:
            assert position == {"step": 12}
            torch.testing.assert_close(tensors, STATE, rtol=0, atol=0)
    assert refused


def test_a_checkpoint_without_a_checksum_opens(run):
    folder, stage = run
    facts = {"format": "1", "stage": stage.name, "position": json.dumps({"step": 3})}
    save_file({"weight": torch.tensor(2.0)}, folder.checkpoint, facts)
    assert folder.load_checkpoint(stage) == ({"weight": 2.0}, {"step": 3})


def test_a_checkpoint_has_the_mode_of_any_other_file(run):
    folder, stage = run
    before = os.umask(0o027)
    try:
        folder.save_checkpoint(stage, STATE, {})
    finally:
        os.umask(before)
    assert folder.checkpoint.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("net", ["vgg_narrow_a", "test_resnet"])
def test_a_flipped_bit_in_a_model_is_noticed(net, tmp_path):
    save_folder(timm.create_model(net), tmp_path, **WHOSE)
    file = tmp_path / "model.safetensors"
    file.write_bytes(flipped(file.read_bytes(), file.stat().st_size // 2))
    with pytest.raises(WeightsError, match=r"damaged.*checksum"):
        load_model(tmp_path)


def test_a_flipped_bit_is_noticed_through_timm_and_in_the_hubs_cache(narrow_model, hub, tmp_path):
    folder = shutil.copytree(narrow_model, tmp_path / "model")
    file = folder / "model.safetensors"
    file.write_bytes(flipped(file.read_bytes(), file.stat().st_size // 2))
    hub.commit_folder("me/net", folder)
    for name in f"local-dir:{folder}", "hf-hub:me/net":
        with pytest.raises(WeightsError, match=r"damaged.*checksum"):
            timm.create_model(name, pretrained=True)


def kill_during(save):
    """Run `save` in a child that the system kills once a file passes 10 kB."""
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
            save()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ


def test_what_a_kill_leaves_of_a_checkpoint_goes_when_the_run_is_taken_up(run, tmp_path):
    folder, stage = run
    folder.save_checkpoint(stage, STATE, {"step": 1})
    large = {"weight": torch.ones(10_000)}
    kill_during(lambda: folder.save_checkpoint(stage, large, {"step": 2}))
    with exclusive(tmp_path):
        assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "checkpoint.safetensors"]
    assert folder.load_checkpoint(stage)[1] == {"step": 1}


def test_what_a_kill_leaves_of_a_model_goes_with_the_next_save(tmp_path):
    model = seeded("vgg_narrow_a")
    kill_during(lambda: save_folder(model, tmp_path, **WHOSE))
    save_folder(model, tmp_path, **WHOSE)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
