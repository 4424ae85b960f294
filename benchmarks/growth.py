"""How `extract` grows with ten times the pictures: python -m benchmarks.growth DATA [FLAG...]"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import VGGZOO, megabytes
from vggzoo.data.datasets import find_images


def main(data: str, *flags: str) -> None:
    files = find_images([data])
    with tempfile.TemporaryDirectory() as scratch:
        for name, some in [("warm-up", files[:2]), ("a tenth", files[::10]), ("all", files)]:
            (folder := Path(scratch, name)).mkdir()
            for index, file in enumerate(some):
                shutil.copy(file, folder / f"{index}{file.suffix}")
            start = time.perf_counter()
            peak = megabytes([*VGGZOO, "extract", folder, "--out", f"{folder} run", *flags], dict(os.environ))
            print(f"{name}: {len(some):,} pictures, {time.perf_counter() - start:.1f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
