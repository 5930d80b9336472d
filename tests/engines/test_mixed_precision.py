from collections import namedtuple

import pytest
import torch

from monai_ext.engines import MixedPrecisionInferer, mixed_precision


@pytest.mark.parametrize(("enabled", "has_hardware_support"), [(True, True), (True, False), (False, True)])
def test_outputs_are_float32_and_close_to_full_precision(enabled, has_hardware_support, monkeypatch):
    monkeypatch.setattr(mixed_precision, "has_bfloat16", lambda device: has_hardware_support)
    torch.manual_seed(0)
    conv, image = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    (result,) = MixedPrecisionInferer(enabled)(image, lambda batch: {"maps": [conv(batch)]})["maps"]
    torch.testing.assert_close(result, conv(image), atol=0.03, rtol=0)
    assert torch.equal(result, conv(image)) != (enabled and has_hardware_support)


@pytest.mark.parametrize("kernel_size", [3, 5])
@pytest.mark.parametrize("size", [(2, 6, 4), (4, 3, 2), (6, 1, 4), (5, 5, 5), (3, 3, 3)])
def test_gradients_of_thin_feature_maps_match_float32(kernel_size, size):
    torch.manual_seed(0)
    conv = torch.nn.Conv3d(32, 32, kernel_size, padding=kernel_size // 2).to(memory_format=torch.channels_last_3d)
    features = torch.randn(2, 32, *size)
    expected, actual = (
        torch.autograd.grad(output.square().sum(), conv.weight)[0]
        for output in (conv(features), MixedPrecisionInferer()(features, conv))
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_named_tuple_and_non_tensor_outputs_keep_their_types():
    output_type = namedtuple("Output", ["logits", "extras"])
    logits = torch.ones(1, 1, 2, 2, dtype=torch.bfloat16)
    actual = MixedPrecisionInferer()(logits, lambda batch: output_type(batch, (None, batch.long(), batch)))
    assert actual.logits.dtype == actual.extras[2].dtype == torch.float32
    assert actual.extras[0] is None
    assert actual.extras[1].dtype == torch.int64
