import numpy as np
import pytest
import torch
from skimage.color import rgb2lab

from monai_ext.ops import hsd_to_rgb, lab_to_rgb, rgb_to_hsd, rgb_to_lab


@pytest.fixture
def colors():
    rgb = torch.rand(2, 3, 9, 11, generator=torch.Generator().manual_seed(0))
    rgb[0, :, 0, :3] = torch.tensor([[0, 1, 1], [0, 1, 0.99], [0, 1, 1]])
    return rgb


@pytest.mark.parametrize("forward, inverse", [(rgb_to_hsd, hsd_to_rgb), (rgb_to_lab, lab_to_rgb)])
def test_round_trip_preserves_colors(colors, forward, inverse):
    torch.testing.assert_close(inverse(forward(colors)), colors, atol=1e-3, rtol=0)


def test_lab_matches_scikit_image(colors):
    np.testing.assert_allclose(rgb_to_lab(colors), rgb2lab(colors.numpy(), channel_axis=1), atol=0.03)


def test_concentration_changes_density_but_not_chroma():
    density = torch.tensor([0.6, 0.9, 0.3]).view(3, 1, 1) * torch.tensor([0.5, 1.0, 2.0])
    hsd = rgb_to_hsd((256 * torch.exp(-density) - 1) / 255)[:, 0]
    expected = torch.tensor([[0.0] * 3, [3**-0.5] * 3, [0.3, 0.6, 1.2]])
    torch.testing.assert_close(hsd, expected, atol=1e-5, rtol=0)
