import torch

from monai_ext.networks import label_statistics


def test_label_statistics_match_mean_and_variance():
    points, tooth_indices = 10 * torch.randn(300, 3), torch.randint(3, (300,))
    statistics = label_statistics(points, 0.5 * torch.nn.functional.one_hot(tooth_indices, 17))
    tooth_points = points[tooth_indices == 2]
    torch.testing.assert_close(
        statistics[1], torch.cat([tooth_points.mean(0), tooth_points.var(0, correction=0)]), atol=1e-3, rtol=0
    )
    assert not statistics[2:].any()
