"""What this process may compute on and write to, found out without the seconds that importing torch takes."""

import os
import sys
from pathlib import Path


def thread_count() -> int:
    """As `torch.set_num_threads` or OMP_NUM_THREADS says, within the process's CPU affinity."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if "torch" in sys.modules:
        return min(sys.modules["torch"].get_num_threads(), cores)
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(wanted) or cores, cores) if wanted.isdecimal() else cores


def may_have_gpu() -> bool:
    """False only on Linux with no driver for NVIDIA, AMD or WSL. Otherwise torch has to be asked."""
    return sys.platform != "linux" or any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))


def cache_folder() -> Path | None:
    """Where things that can be made again are kept: VGGZOO_CACHE, unless that is "off", or else the usual place."""
    folder = os.environ.get("VGGZOO_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vggzoo")
    return None if folder == "off" else Path(os.path.expanduser(folder))  # noqa: PTH111 (pathlib raises without a home)
