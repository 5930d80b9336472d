"""The batched torch implementation matches the single-tile NumPy and Numba implementation."""

import numpy as np
import pytest
import torch

from monai_ext.ops.stain.sample_batch import sample_tissue_batch
from monai_ext.ops.stain.samples import sample_tissue
from monai_ext.phantoms import SYNTHETIC_LABS, histology_phantom
from monai_ext.transforms import MacenkoNormalize, ReinhardNormalize, VahadaneNormalize

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def tiles():
    images = [torch.from_numpy(histology_phantom(128, lab=lab).image) for lab in range(len(SYNTHETIC_LABS))]
    white, sparse = (torch.full_like(images[0], 245) for _ in range(2))
    sparse[:, 40:64, 40:64] = images[0][:, 40:64, 40:64]
    single_stains = [torch.tensor(color).reshape(3, 1, 1) for color in ((225, 140, 190), (90, 70, 160))]
    noise = torch.randint(-3, 4, white.shape, generator=torch.Generator().manual_seed(0))
    return torch.stack([*images, white, sparse, white * 0, *((color + noise).byte() for color in single_stains)])


@pytest.mark.parametrize("device", DEVICES)
def test_batch_sampling_selects_same_pixels_as_single_tiles(tiles, device):
    sample, has_tissue = sample_tissue_batch(tiles.to(device), 4096)
    expected = [sample_tissue([tile], 4096) for tile in tiles]
    assert has_tissue.tolist() == [pixels is not None for pixels in expected]
    assert has_tissue.sum() == len(tiles) - 2
    for actual, pixels in zip(sample.iterate_tiles(), expected, strict=True):
        assert pixels is None or np.array_equal(actual, pixels)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("normalizer_class", [MacenkoNormalize, ReinhardNormalize, VahadaneNormalize])
def test_batch_normalization_matches_single_tiles(tiles, normalizer_class, dtype, device):
    normalizer, batch = normalizer_class(), tiles if dtype == torch.uint8 else tiles / 255
    actual = normalizer._normalize_on_device(batch) if device == "cpu" else normalizer(batch.to(device))
    expected = torch.stack([normalizer(tile) for tile in batch])
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1 if dtype == torch.uint8 else 1e-3)
