"""Scores, as fractions from 0 to 1."""

import numpy as np

WITHOUT_LEAKS = "_without_leaks"
"""Ends the name of a score that leaves out the pictures with a copy, or their group, in training."""


def recall_by_class(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """NaN for a class that does not occur in `truth`."""
    counts = np.bincount(truth, minlength=classes)
    hits = np.bincount(truth[truth == predicted], minlength=classes)
    return np.divide(hits, counts, out=np.full(classes, np.nan), where=counts > 0)


def average_precision(positive: np.ndarray, scores: np.ndarray, eleven_points: bool = False) -> float:
    """VOC's measure: the area under the precision–recall curve, after precision is made to fall monotonically.

    VOC-2007 instead averages that curve at the `eleven_points` of recall 0, 0.1, ..., 1. NaN if nothing is positive.
    """
    if not positive.any():
        return np.nan
    ranked = positive[np.argsort(-scores, kind="stable")]
    precision = ranked.cumsum() / np.arange(1, len(ranked) + 1)
    at_hits = np.maximum.accumulate(precision[::-1])[::-1][ranked]
    if eleven_points:
        hits_needed = -(-np.arange(11) * len(at_hits) // 10)
        return float(at_hits[np.maximum(hits_needed, 1) - 1].mean())
    return float(at_hits.mean())
