import timm
import torch
from narrow_nets import seeded

from vggzoo.registry import load_model
from vggzoo.weights.folder import save_folder, short_side_of


def test_a_saved_folder_gives_the_same_model(tmp_path, narrow_model):
    model = seeded("vgg_narrow_d_bn", num_classes=2, ceil_pooling=True).to(memory_format=torch.channels_last)
    save_folder(model, tmp_path, origin="Mine", licence="mit", class_names=["a", "b"], short_side=384)
    x = torch.randn(1, 3, 229, 240)
    for loaded in load_model(str(tmp_path)), timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval():
        torch.testing.assert_close(loaded(x), model(x))
        assert short_side_of(loaded) == 384
        assert loaded.pretrained_cfg["label_names"] == ["a", "b"]
    assert short_side_of(load_model(str(narrow_model))) == 256
