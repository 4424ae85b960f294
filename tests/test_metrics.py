from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score

from vggzoo.metrics import average_precision, recall_by_class


def test_both_average_precisions_match_a_ranking_worked_out_by_hand():
    # Hits at ranks 1, 4 and 5 have precision 1, 1/2 and 3/5; made monotonic, 1, 3/5 and 3/5.
    positive, scores = np.array([0, 1, 1, 0, 1, 0], bool), np.array([5.0, 6, 2, 4, 3, 1])
    assert average_precision(positive, scores) == pytest.approx((1 + 0.6 + 0.6) / 3)
    assert average_precision(positive, scores, eleven_points=True) == pytest.approx((4 * 1 + 7 * 0.6) / 11)


@given(st.lists(st.booleans(), min_size=1, max_size=40).filter(any))
def test_both_average_precisions_follow_vocs_definition(ranking):
    hits = np.cumsum(ranking).tolist()
    curve = [(Fraction(hit, hits[-1]), Fraction(hit, rank)) for rank, hit in enumerate(hits, start=1)]

    def mean_best_precision(recalls):
        return float(sum(max(p for r, p in curve if r >= recall) for recall in recalls) / len(recalls))

    arguments = np.array(ranking), -np.arange(len(ranking))
    eleven, steps = [Fraction(i, 10) for i in range(11)], [Fraction(i + 1, hits[-1]) for i in range(hits[-1])]
    assert average_precision(*arguments, eleven_points=True) == pytest.approx(mean_best_precision(eleven))
    assert average_precision(*arguments) == pytest.approx(mean_best_precision(steps))


def test_recall_matches_scikit_learn_and_is_nan_for_an_absent_class():
    truth, predicted = np.random.default_rng(0).integers(0, 4, (2, 50))
    np.testing.assert_allclose(
        recall_by_class(truth, predicted, 5), [*recall_score(truth, predicted, average=None), np.nan]
    )
