import numpy as np
import pytest
from monai import metrics as monai_metrics
from monai.apps.pathology.utils import compute_isolated_tumor_cells, compute_multi_instance_mask
from scipy import ndimage

from monai_ext.metrics import (
    FROCTargets,
    froc_score,
)


def create_smooth_noise(seed, shape=(200, 260)):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 6)
    return field / field.std()


@pytest.mark.filterwarnings("ignore:.*major_axis_length:FutureWarning:monai")
def test_froc_matches_monai_reference():
    rng, actual, expected = np.random.default_rng(0), [], []
    for seed in range(6):
        mask = create_smooth_noise(seed) > 1.7
        cells = np.concatenate([rng.integers(200, size=(12, 2)), rng.permutation(np.argwhere(mask))[:12]])
        scores = rng.integers(1, 32, 24) / 32
        actual.append(FROCTargets(mask, 7.776).match(cells, scores))
        labels = compute_multi_instance_mask(mask.astype(int), 37.5 / 7.776)
        ignored = compute_isolated_tumor_cells(labels, 275 / 7.776)
        assert 0 < len(ignored) < labels.max()
        expected.append(monai_metrics.compute_fp_tp_probs(scores, *cells.T, labels, ignored))
    false_positives, true_positives, counts = zip(*expected, strict=True)
    curve = monai_metrics.compute_froc_curve_data(
        np.concatenate(false_positives), np.concatenate(true_positives), sum(counts), 6
    )
    score = froc_score(*map(np.concatenate, zip(*actual, strict=True)), 6)
    assert 0.1 < score < 0.9
    assert score == pytest.approx(monai_metrics.compute_froc_score(*curve))


def test_targets_fill_holes_dilate_and_ignore_isolated_cells():
    mask = np.zeros((100, 200), bool)
    mask[10:60, 10:60], mask[15:55, 15:55], mask[80:85, 150:155] = True, False, True
    targets = FROCTargets(mask, 10)
    hits, false_positives = targets.match([(35, 35), (62, 30), (63, 30), (82, 152)], [0.6, 0.7, 0.8, 0.9])
    assert (hits.tolist(), false_positives.tolist()) == ([0.7], [0.8])
    assert froc_score(hits, false_positives[:0], 1) == 1
    assert froc_score(hits * 0, false_positives[:0], 1) == 0
    assert np.isnan(froc_score(*FROCTargets(mask & False, 10).match([(1, 1)], [0.9]), 1))
