"""Devices, cores and compiled kernels on machines unlike this one."""

import importlib.util
import os
import subprocess
import sys
import threading
import warnings
from functools import partial

import joblib
import numpy as np
import pytest
import torch
from narrow_nets import seeded
from threadpoolctl import threadpool_info, threadpool_limits

from tests import plain
from vggzoo import compiling
from vggzoo.devices import choose_device, full_fp32
from vggzoo.engine.build import build_engine
from vggzoo.errors import SettingError
from vggzoo.parallel import thread_count
from vggzoo.svm.solver import Solver
from vggzoo.training.loader import default_workers

FAULTS = {
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver": "too old",
    "CUDA error: no kernel image is available for execution on the device\nFor debugging consider": "no kernel image",
}


def with_a_card(monkeypatch, fault=None):
    """torch counts a card, as it does by asking the driver alone, and fails on its first use if there is a fault."""

    def ones(*shape, device):
        if fault:
            raise RuntimeError(fault)
        return torch.full(shape, 1.0)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)


def test_a_card_that_works_is_chosen(monkeypatch):
    with_a_card(monkeypatch)
    assert choose_device() == torch.device("cuda:0")


@pytest.mark.parametrize(("fault", "reason"), FAULTS.items(), ids=FAULTS.values())
def test_a_card_that_torch_cannot_use_gives_way_to_the_cpu(monkeypatch, fault, reason):
    with_a_card(monkeypatch, fault)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert [choose_device().type for _ in range(3)] == ["cpu"] * 3
    [warning] = said
    assert reason in str(warning.message)
    with pytest.raises(SettingError, match=f"{reason}.*--device cpu"):
        choose_device("cuda")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SettingError, match=f"{reason}.*--device cpu"):
        choose_device()


def test_full_fp32_lasts_until_the_last_thread_leaves():
    conv, entered, leave = torch.backends.cudnn.conv, threading.Event(), threading.Event()
    before = conv.fp32_precision

    @full_fp32()
    def first():
        entered.set()
        leave.wait()

    (thread := threading.Thread(target=first)).start()
    entered.wait()
    with full_fp32():
        leave.set()
        thread.join()
        inside = conv.fp32_precision
    assert (inside, conv.fp32_precision) == ("ieee", before) != ("ieee", "ieee")


@pytest.fixture
def host(monkeypatch, request):
    """Makes this a host of 64 cores, with a quota and with `torchrun`'s variables."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))

    def make(quota, ranks, wanted):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
        monkeypatch.setattr(joblib, "cpu_count", lambda: quota)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        monkeypatch.setenv("OMP_NUM_THREADS", str(wanted))
        torch.set_num_threads(wanted or 64)

    return make


@pytest.mark.parametrize("with_torch", [True, False])
@pytest.mark.parametrize(
    ("quota", "ranks", "wanted", "threads", "loaders"),
    [(64, 4, 1, 16, 16), (64, 4, 3, 3, 16), (64, 1, 1, 1, 24), (2, 1, "", 2, 2), (8, 2, 1, 4, 4), (2, 4, 1, 1, 1)],
)
def test_threads_follow_the_quota_the_ranks_and_the_user(
    host, monkeypatch, with_torch, quota, ranks, wanted, threads, loaders
):
    host(quota, ranks, wanted)
    assert default_workers(torch.device("cuda")) == loaders
    with monkeypatch.context() as early:
        if not with_torch:
            early.delitem(sys.modules, "torch")
        counted = thread_count()
    assert counted == threads


def test_a_rank_gives_torch_and_the_svms_products_its_share(host):
    engine = build_engine(seeded("vgg_narrow_a"), "relu7", "cpu", "fp32")
    host(4, 2, 1)
    list(engine.run([[plain.noise(32, 32)]], list, flip=False))
    assert torch.get_num_threads() == 2
    with threadpool_limits(1, "blas"):
        Solver(np.eye(3, dtype=np.float32))
        assert all(pool["num_threads"] == 2 for pool in threadpool_info() if pool["user_api"] == "blas")


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Imports a small kernel afresh, and returns its result and whether it came from the cache."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    file = tmp_path / "kernel.py"
    file.write_text("from vggzoo.compiling import compiled\n@compiled\ndef add(x):\n    return x + 0x12345678\n")

    def call():
        spec = importlib.util.spec_from_file_location("kernel", file)
        monkeypatch.setitem(sys.modules, "kernel", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.add(1), bool(module.add.stats.cache_hits)

    return call


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: b""),
        ("nbi", lambda data: data[:40]),
        ("nbc", lambda data: b""),
        ("nbc", lambda data: data.replace(b"\x78\x56\x34\x12", b"\x79\x56\x34\x12")),
    ],
)
def test_a_damaged_kernel_is_compiled_again(kernel, tmp_path, suffix, damage):
    assert kernel() == (0x12345679, False)
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [kernel()[0], kernel()] == [0x12345679, (0x12345679, True)]


def test_each_processor_has_its_own_kernel_files(kernel, tmp_path, monkeypatch):
    kernel()
    monkeypatch.setattr(compiling, "_TARGET", ("x86_64", "haswell", "+avx2"))
    assert not kernel()[1]
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def test_features_that_numba_is_told_to_leave_are_not_used():
    script = """
from llvmlite import binding
host = binding.get_host_cpu_features
def with_vnni():
    features = host()
    features.update(avx2=True, avx512bw=True, avx512vnni=True)
    return features
binding.get_host_cpu_features = with_vnni
from vggzoo.engine.cpu.isa import PORTABLE, this_processor
print(this_processor() != PORTABLE, "bf16" in this_processor().formats)
"""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU")}
    said = subprocess.check_output([sys.executable, "-c", script], env=variables | {"NUMBA_ENABLE_AVX": "0"}, text=True)
    assert said.split() == ["False", "False"]


def test_a_file_that_ends_too_early_is_not_taken_for_the_users_abort(vggzoo_cli, monkeypatch):
    def cut_short(*_):
        raise EOFError("Ran out of input")

    monkeypatch.setattr("vggzoo.models.load.resolve", cut_short)
    with pytest.raises(RuntimeError, match=r"ended too early.*Ran out of input"):
        vggzoo_cli("weights", "push", "model", "me/net")
