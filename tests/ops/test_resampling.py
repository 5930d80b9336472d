import torch
from torch.nn import functional

from monai_ext.ops import SlabResampler


def test_upsampling_is_linear_and_downsampling_is_area_mean():
    values = torch.randn(2, 6, 12, 5)
    upsampled = functional.interpolate(values[None], (17, 12, 11), mode="trilinear")[0]
    torch.testing.assert_close(SlabResampler((6, 12, 5), (17, 12, 11))(values), upsampled)
    torch.testing.assert_close(SlabResampler((6, 12, 5), (2, 3, 5))(values), functional.avg_pool3d(values, (3, 4, 1)))
