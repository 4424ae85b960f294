import math
from contextlib import nullcontext

import numpy as np
import pytest

from vggzoo.engine.cpu import memory, ops, pack, sparse, trunk
from vggzoo.engine.cpu.simd import LINE

GUARD = 4096


@pytest.fixture
def guards(monkeypatch):
    """Every buffer starts full of NaN and lies between more of it: a stray read shows in the result, a write here."""
    margins = []

    def allocate(shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.full(size + 2 * GUARD + LINE, 0xFF, np.uint8)
        start = GUARD + -memory.ctypes.data % LINE
        margins.extend([memory[:start], memory[start + size :]])
        return memory[start : start + size].view(dtype).reshape(shape)

    for module in (ops, pack, sparse, trunk):
        monkeypatch.setattr(module, "allocate", allocate)
    monkeypatch.setattr(memory.Scratch, "lend", lambda _: nullcontext(allocate))
    yield allocate
    assert margins
    assert all((margin == 0xFF).all() for margin in margins)
