import numpy as np
import pytest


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
