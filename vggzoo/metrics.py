"""Scores, as fractions from 0 to 1."""

import numpy as np

WITHOUT_LEAKS = "_without_leaks"
"""Ends the name of a score that leaves out the pictures with a copy, or their group, in training."""

_Z = 1.959964  # a normal variable lies within this many deviations of its mean 95 times in 100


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


def ranks_of(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """How many classes come before the true one in each row. Of equals the first comes first, as in `predict`."""
    own = np.take_along_axis(probabilities, truth[:, None], axis=1)
    earlier = np.arange(probabilities.shape[1]) < truth[:, None]
    return ((probabilities > own) | ((probabilities == own) & earlier)).sum(axis=1)


def error_rates(wrong: dict[str, np.ndarray]) -> dict[str, dict[str, object]]:
    """From whether each answer is wrong by each measure, the `metrics` and `intervals` of `results.json`."""
    return {
        "metrics": {name: float(np.mean(misses)) for name, misses in wrong.items()},
        "intervals": {name: interval(int(np.sum(misses)), len(misses)) for name, misses in wrong.items()},
    }


def interval(count: int, total: int) -> list[float]:
    """Wilson's 95% interval for a share, which stays sound for few pictures and for shares near 0."""
    middle, reach = count + _Z**2 / 2, _Z * (count * (total - count) / total + _Z**2 / 4) ** 0.5
    return [max(0.0, (middle - reach) / (total + _Z**2)), min(1.0, (middle + reach) / (total + _Z**2))]


def mean_interval(distances: np.ndarray) -> list[float]:
    """Student's 95% interval for the mean of two or more values, none of them negative."""
    from scipy.special import stdtrit

    mean, count = distances.mean(), len(distances)
    reach = stdtrit(count - 1, 0.975) * distances.std(ddof=1) / count**0.5
    return [max(0.0, float(mean - reach)), float(mean + reach)]


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
