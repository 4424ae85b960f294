import pytest

from vggzoo.errors import SettingError
from vggzoo.training.recipe import read_recipe


def test_a_users_file_gives_its_shared_keys_to_each_stage(tmp_path):
    text = 'batch = 8\nmodel = "m"\n[stages.one]\nepochs = 2\n[stages.two]\nstart = "previous"\nbatch = 4\n'
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    one, two = read_recipe(tmp_path / "mine.toml").stages
    assert (one.batch, one.epochs, two.batch, two.model) == (8, 2, 4, "m")


def test_a_change_to_one_stage_outranks_a_change_to_all():
    stages = read_recipe("ilsvrc", ["a.epochs=2", "steps=7", "stages.jitter.short_side=[300, 400]"]).stages
    assert [stage.length(2560) for stage in stages] == [20, 7, 7, 7]
    assert stages[-1].short_side == (300, 400)


def test_net_a_is_not_trained_twice():
    assert [stage.name for stage in read_recipe("ilsvrc", model="vgg_a_repro").stages] == ["a", "s384", "jitter"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("lerning_rate=1", "Did you mean learning_rate"),
        ("s348.epochs=1", "Did you mean s384"),
        ("batch", "key=value"),
        ("batch=0", "whole number from 1"),
        ("batch=true", "whole number"),
        ("learning_rate=nan", "a number"),
        ("learning_rate=0,01", "a number"),
        ("short_side=200", "from 224"),
        ("short_side=[512, 256]", "least, most"),
        ("schedule=linear", "plateau, fixed, cosine"),
        ("stages=s384", "there is none"),
        ("s384.model=vgg_e_repro", "no other model"),
    ],
)
def test_a_bad_change_is_named(change, message):
    with pytest.raises(SettingError, match=message):
        read_recipe("ilsvrc", [change])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[stages.a]\nmomentun = 0.9", "Did you mean momentum"),
        ("[stage.a]\nbatch = 1", "Did you mean stages"),
        ('[stages."../a"]', "rename the stage"),
        ("batch = ", "not valid TOML"),
        ("format = 2", "format 2"),
        ("mixup = 0.2\nbatch = 3", "even batch"),
        ("", "no settings"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(SettingError, match=message):
        read_recipe(tmp_path / "bad.toml")
