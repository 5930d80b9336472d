import numpy as np
from sklearn.metrics import roc_curve

from monai_ext.metrics.roc import compute_roc_curve, rank_scores


def test_weighted_curve_with_ties_equals_scikit_learn():
    random = np.random.default_rng(0)
    scores, is_positive, weights = random.integers(9, size=50) / 9, random.random(50) < 0.4, random.random(50)
    expected = roc_curve(is_positive, scores, sample_weight=weights, drop_intermediate=False)[:2]
    np.testing.assert_allclose(compute_roc_curve(rank_scores(scores), is_positive, weights), expected)
