import pytest
import torch
from torch.nn import functional

from monai_ext.data import InputError
from monai_ext.inferers import PaddingInferer


@pytest.mark.parametrize(("size", "expected"), [((5, 17), (8, 24)), ((16, 8, 9), (16, 8, 16)), ((3, 8), (8, 16))])
def test_network_receives_multiples_and_outputs_stay_aligned(size, expected):
    image = torch.randn(2, 1, *size)

    def run_network(padded):
        assert padded.shape[2:] == expected
        return [padded, torch.stack([padded, -padded], 1), functional.interpolate(padded, scale_factor=0.5)]

    full, stacked, halved = PaddingInferer(8)(image, run_network)
    assert torch.equal(full, image)
    assert torch.equal(stacked, torch.stack([image, -image], 1))
    assert torch.equal(halved, image[(..., *[slice(None, None, 2)] * len(size))])


def test_size_multiple_must_be_positive():
    with pytest.raises(InputError, match="size_multiple must be a positive integer, got 0"):
        PaddingInferer(0)
