import numpy as np
import torch

from monai_ext.ops import (
    Cloud,
    fovea_log_weights,
    weighted_sample,
)


def test_weighted_sample_matches_rejection_sampling():
    points, rng = torch.linspace(0, 2.5, 8)[:, None] * torch.tensor([1.0, 0, 0]), np.random.default_rng(0)
    log_weights = fovea_log_weights(points, points[0], 1.0)
    kernel = np.exp(-(points[:, 0].numpy() ** 2) / 2)
    counts = np.zeros((2, 8))
    for _ in range(2000):
        accepted = set()
        while len(accepted) < 3:
            if kernel[index := rng.integers(8)] >= rng.random():
                accepted.add(index)
        counts[0, list(accepted)] += 1
        counts[1, weighted_sample(log_weights, 3)] += 1
    np.testing.assert_allclose(*counts / 2000, atol=0.045)


def test_fovea_kernel_is_clamped_to_floor():
    points = torch.tensor([[0.0, 0, 0], [50, 0, 0]])
    torch.testing.assert_close(fovea_log_weights(points, points[0], 2.0, 0.1).exp(), torch.tensor([1, 0.1]))


def test_pooling_weights_by_area_and_separates_batch_items():
    rows = torch.tensor([[0.1, 0, 0, 1, 0, 0, 3], [0.5, 0, 0, 0, 1, 0, 1], [0.9, 0, 0, 0, 0, 1, 2]])
    pooled, parent = Cloud.from_rows(rows, torch.tensor([0, 0, 1])).pooled(1.0)
    torch.testing.assert_close(pooled.rows(), torch.stack([torch.tensor([0.2, 0, 0, 0.75, 0.25, 0, 4]), rows[2]]))
    assert (parent.tolist(), pooled.batch.tolist()) == ([0, 0, 1], [0, 1])
