"""What this process may compute on and write to, found out without the seconds that importing torch takes."""

import os
import sys
from multiprocessing import parent_process
from pathlib import Path


def core_share() -> int:
    """The cores that CPU affinity and a container's quota allow, divided among `torchrun`'s ranks on this machine."""
    return max(1, _cores() // _local_ranks())


def thread_count() -> int:
    """As `torch.set_num_threads` or OMP_NUM_THREADS says, within the cores that the process may use."""
    if "torch" in sys.modules:
        wanted = sys.modules["torch"].get_num_threads()
    else:
        wanted = int(text) if (text := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else 0
    return core_share() if not wanted or (wanted == 1 and limited_by_torchrun()) else min(wanted, _cores())


def align_torch() -> None:
    """Give torch, if it is loaded, the same count. It knows nothing of a container's quota or of a rank's share."""
    if (torch := sys.modules.get("torch")) and (count := thread_count()) != torch.get_num_threads():
        torch.set_num_threads(count)


def limited_by_torchrun() -> bool:
    """Whether OMP_NUM_THREADS is the 1 that `torchrun` fills in. A rank's own workers do keep to one thread."""
    return _local_ranks() > 1 and os.environ.get("OMP_NUM_THREADS") == "1" and not parent_process()


def _cores() -> int:
    import joblib

    return joblib.cpu_count()


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def may_have_gpu() -> bool:
    """False only on Linux with no driver for NVIDIA, AMD or WSL. Otherwise torch has to be asked."""
    return sys.platform != "linux" or any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))


def cache_folder() -> Path | None:
    """Where things that can be made again are kept: VGGZOO_CACHE, unless that is "off", or else the usual place."""
    folder = os.environ.get("VGGZOO_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vggzoo")
    return None if folder == "off" else Path(os.path.expanduser(folder))  # noqa: PTH111 (pathlib raises without a home)
