import numpy as np
import pytest
import torch
from monai import metrics
from scipy import ndimage

from monai_ext.metrics import (
    lesion_counts,
    overlap_scores,
    surface_scores,
)


@pytest.mark.parametrize("spacing", [(1.0, 1.0), (0.7, 1.3, 2.5)])
def test_scores_match_monai(spacing):
    noise = np.random.default_rng(0).normal(size=(2, *[24] * len(spacing)))
    pred, label = (ndimage.gaussian_filter(field, 3) > 0 for field in (noise[0], noise.sum(0)))
    pair = [torch.from_numpy(mask)[None, None] for mask in (pred, label)]
    expected = {
        "dice": metrics.compute_dice(*pair),
        "iou": metrics.compute_iou(*pair),
        "hd95": metrics.compute_hausdorff_distance(*pair, percentile=95, spacing=spacing),
        "surface_dice": metrics.compute_surface_dice(*pair, [2.0], spacing=spacing),
    }
    scores = overlap_scores(pred, label) | surface_scores(pred, label, spacing)
    assert scores == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-5)


def test_lesions_are_counted_per_connected_component():
    label, pred = np.zeros((2, 30, 40), bool)
    label[:10, :10] = label[20:, :10] = label[:10, 30:] = True
    pred[:5, :5] = pred[20, 0] = pred[25, 25] = True
    assert lesion_counts(pred, label) == {"lesions": 3, "found": 1, "false_lesions": 1}


@pytest.mark.parametrize("density", [0.01, 0.3])
def test_surface_scores_do_not_depend_on_the_tree_size(monkeypatch, density):
    pred, truth = np.random.default_rng(0).random((2, 30, 12, 9)) < density
    truth[8:20] = pred[25:] = False
    expected = surface_scores(pred, truth, (0.5, 1, 2))
    monkeypatch.setattr("monai_ext.metrics.segmentation.overlap.MAX_TREE_POINTS", 7)
    assert surface_scores(pred, truth, (0.5, 1, 2)) == expected
