"""The SVM beside LinearSVC, and at scale.

python -m benchmarks.svm sweep RUN    on the first split of a `--protocol caltech101` run
python -m benchmarks.svm scale        on 200,000 synthetic descriptors of 100 classes
"""

import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.svm import LinearSVC

from vggzoo import LinearSVM
from vggzoo.svm.cross_validate import COSTS
from vggzoo.svm.solver import Solver


def sweep(run: Path) -> None:
    index = [json.loads(line) for line in (run / "index.jsonl").read_text().splitlines()]
    features, labels = np.load(run / "features.npy"), np.unique([row["label"] for row in index], return_inverse=True)[1]
    train, test = (np.array([row["split"] == split for row in index]) for split in ("train", "test"))
    rows, targets = features[train], np.where(labels[train, None] == np.unique(labels), 1, -1)

    def ours() -> list[tuple[np.ndarray, np.ndarray]]:
        solver = Solver(rows)
        return [solver.weights(solution.duals) for solution in solver.path(targets, np.ones(len(rows)), COSTS)]

    def theirs() -> list[tuple[np.ndarray, np.ndarray]]:
        return [(svm.coef_, svm.intercept_) for svm in (LinearSVC(C=c).fit(rows, labels[train]) for c in COSTS)]

    ours()  # compiles
    seconds, solutions = {}, {}
    for contender in (ours, theirs):
        start = time.perf_counter()
        solutions[contender] = contender()
        seconds[contender] = time.perf_counter() - start
    print(f"vggzoo {seconds[ours]:.2f} s, LinearSVC {seconds[theirs]:.1f} s: {seconds[theirs] / seconds[ours]:.1f}×")

    for c, *pair in zip(COSTS, *solutions.values(), strict=True):
        slacks = [np.maximum(0, 1 - targets * (rows @ w.T + b)) for w, b in pair]
        one, other = (((w**2).sum() + b @ b) / 2 + c * (s**2).sum() for (w, b), s in zip(pair, slacks, strict=True))
        equal = np.equal(*((features[test] @ w.T + b).argmax(axis=1) for w, b in pair)).mean()
        print(f"C={c}: objective {one / other - 1:+.4%} against LinearSVC's, {equal:.2%} of test predictions equal")


def scale(count: int = 200_000, classes: int = 100, width: int = 4096) -> None:
    """Like real descriptors, the rows are non-negative, of unit length, and vary mostly along a few directions."""
    random = np.random.default_rng(0)
    centres, directions = (random.standard_normal(shape, np.float32) for shape in [(classes, 64), (64, width)])
    labels, rows = np.arange(count + 10_000) % classes, np.empty((count + 10_000, width), np.float32)
    for start in range(0, len(rows), 1000):
        latent = centres[labels[start : start + 1000]] + 1.5 * random.standard_normal((1000, 64), np.float32)
        block = np.maximum(latent @ directions + 5 * random.standard_normal((1000, width), np.float32), 0)
        rows[start : start + 1000] = block / np.linalg.norm(block, axis=1, keepdims=True)

    start_time = time.perf_counter()
    svm = LinearSVM().fit(rows[:count], labels[:count])
    seconds, peak = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{seconds:.0f} s to choose C={svm.C_} and fit; held-out accuracy {svm.score(rows[count:], labels[count:]):.1%}"
    )
    print(f"the process's peak memory is {peak / 1e9:.2f} GB, {peak / rows[:count].nbytes:.2f}× the descriptors'")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["sweep", run]:
            sweep(Path(run))
        case ["scale", *sizes]:
            scale(*map(int, sizes))
        case _:
            sys.exit(__doc__)
