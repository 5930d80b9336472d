import pytest
import torch
from torch import nn

from monai_ext.networks import ConvUnit


@pytest.mark.parametrize("spatial_dims", [1, 2, 3])
def test_folded_norm_equals_unfolded_layers(spatial_dims):
    unit, image = ConvUnit(spatial_dims, 2, 3, stride=2, prelu=True), torch.randn(2, 2, *[9] * spatial_dims)
    for tensor in unit[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    expected = nn.Sequential(*unit.eval())(image)
    with torch.no_grad():
        torch.testing.assert_close(unit(image), expected)


def test_traced_conv_unit_keeps_batch_norm():
    unit, image = ConvUnit(2, 2, 3).eval(), torch.randn(2, 2, 9, 9)
    with torch.no_grad():
        traced = torch.jit.trace(unit, image)
        torch.testing.assert_close(traced(image), unit(image))
    assert "batch_norm" in str(traced.inlined_graph)


def test_separable_unit_equals_rank_one_convolution():
    unit, image = ConvUnit(2, 5, 7, dilation=2, separable=True), torch.rand(1, 5, 9, 9)
    depthwise, pointwise = unit[0]
    kernel = pointwise.weight * depthwise.weight.transpose(0, 1)
    torch.testing.assert_close(unit[0](image), nn.functional.conv2d(image, kernel, padding=2, dilation=2))
