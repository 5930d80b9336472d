import numpy as np
import pytest
from sklearn.metrics import f1_score, precision_recall_curve, roc_auc_score

from monai_ext.metrics import (
    binary_scores,
)
from monai_ext.metrics.metastasis.binary import compute_operating_points


def test_patch_scores_match_sklearn():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=300)
    scores = (0.3 * labels + 0.7 * rng.random(300)).round(1)
    actual = binary_scores(labels, scores)
    assert (actual["auc"], actual["f1"]) == pytest.approx(
        (roc_auc_score(labels, scores), f1_score(labels, scores > 0.5))
    )
    precision, recall, _ = precision_recall_curve(labels, scores)
    np.testing.assert_allclose(compute_operating_points(labels, scores)["precision"], precision[-2::-1])
    np.testing.assert_allclose(compute_operating_points(labels, scores)["recall"], recall[-2::-1])
