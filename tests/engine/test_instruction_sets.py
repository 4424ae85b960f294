"""Numba compiles for one processor, so each other one gets a process of its own for the kernels' tests."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from vggzoo.compiling import CPU_FEATURES
from vggzoo.engine.cpu.isa import INSTRUCTION_SETS, this_processor

pytestmark = pytest.mark.skipif("sse2" not in CPU_FEATURES, reason="imitates other x86 processors")

PROCESSORS = {
    "zen": "znver4",
    "amx": "sapphirerapids",
    "avx512-vnni": "cascadelake",
    "avx512": "skylake-avx512",
    "avx-vnni": "alderlake",
    "avx2": "haswell",
    "portable": "x86-64",
}
OTHERS = {isa.name: isa for isa in INSTRUCTION_SETS if isa != this_processor()}
_STREAMS, _BACKWARD = (Path(__file__).with_name(name) for name in ("test_streams.py", "test_backward_kernels.py"))
_RUN = "import sys, pytest, vggzoo.engine.cpu.isa as isa; print(isa.this_processor().name); sys.exit(pytest.main())"


def _try(name):
    isa, chosen = OTHERS[name], "compile"
    if isa.needs <= CPU_FEATURES:
        numbers = "" if name in ("avx2", "portable") else "and not fp32"  # the rest add nothing to fp32
        chosen += " or (streamed and not 5x5)" * (name in ("avx2", "portable"))  # and only lanes matter to streams
        chosen += f" or ((usual or small or tiles or turns or skipping or overflows or nan) {numbers} and not 5x5)"
    forced = {
        "NUMBA_CPU_NAME": PROCESSORS[name],
        "NUMBA_CPU_FEATURES": ",".join(f"+{one}" for one in sorted(isa.needs)),
    }
    files = [Path(__file__).with_name("test_kernels.py"), *[_STREAMS] * (name in ("avx2", "portable"))]
    files += [_BACKWARD] * (name in ("avx2", "avx512-vnni"))
    command = [sys.executable, "-c", _RUN, *files, "-n0", "-k", chosen]
    return subprocess.run(command, env=os.environ | forced | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def outcomes():
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(OTHERS, pool.map(_try, OTHERS), strict=True))


@pytest.mark.parametrize("name", OTHERS)
def test_each_instruction_set_passes_or_at_least_compiles(outcomes, name):
    outcome = outcomes[name]
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert outcome.stdout.startswith(f"{name}\n")
    assert " passed" in outcome.stdout
