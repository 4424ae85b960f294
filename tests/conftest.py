import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from vggzoo.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# The plugin of narrow nets counts as installed, here and in every process that a test starts.
PLUGIN = str(Path(__file__).parent / "plugin")
sys.path.insert(0, PLUGIN)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PLUGIN, os.environ.get("PYTHONPATH")]))

# Two processes run the tests, and torch's idle threads would spin on the other's core.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch fills large tensors sooner on huge pages

CACHE = tempfile.TemporaryDirectory()
os.environ["VGGZOO_CACHE"] = CACHE.name


@pytest.fixture(scope="session")
def real_data():
    """The folder of public pictures that docs/architecture.md describes."""
    if not os.environ.get("VGGZOO_TEST_DATA"):
        pytest.skip("VGGZOO_TEST_DATA is not set")
    return Path(os.environ["VGGZOO_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def net_d():
    """Net D with its real weights. Tests share it, so none may change it."""
    import timm

    return timm.create_model("vgg_d_repro", pretrained=True).eval()


@pytest.fixture(scope="session")
def narrow_model(tmp_path_factory):
    """A model folder for quick commands: `vgg_narrow_d` with seeded random weights and 1000 classes."""
    from narrow_nets import seeded

    from vggzoo.weights.folder import save_folder

    folder = tmp_path_factory.mktemp("narrow_model")
    save_folder(seeded("vgg_narrow_d"), folder, origin="Seeded random numbers, for tests", licence="mit")
    return folder


@pytest.fixture
def clusters():
    """Unit rows that look like descriptors: no negative entry, much in common, and classes that overlap."""

    def make(counts, width, noise=2.0, seed=0):
        random = np.random.default_rng(seed)
        labels = np.repeat(np.arange(len(counts)), counts)
        rows = random.normal(size=(len(counts), width))[labels] + noise * random.normal(size=(len(labels), width))
        rows = np.maximum(rows + 1, 0.01).astype(np.float32)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True), labels

    return make


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def vggzoo_cli(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run
