import numpy as np
import pytest

from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import (
    RandOrientedCrop,
    RandScannerJitter,
)

TILE = histology_phantom(300, noise=4).image


def test_crop_samples_all_eight_orientations():
    crop, center = RandOrientedCrop(100).set_random_state(0), TILE[:, 100:200, 100:200]
    expected = {np.rot90(image, turns, (1, 2)).tobytes() for image in (center, center[:, ::-1]) for turns in range(4)}
    assert {crop(TILE).tobytes() for _ in range(60)} == expected


def test_small_patch_is_padded_by_reflection():
    small = TILE[:, :10, :10]
    result = RandOrientedCrop(30)(small)
    assert np.array_equal(np.sort(result, None), np.sort(np.repeat(small, 9), None))


def test_scanner_jitter_increases_with_strength():
    changes = [
        np.abs(RandScannerJitter(1, strength).set_random_state(0)(TILE) - TILE.astype(int)).mean()
        for strength in (0, 0.3, 1)
    ]
    assert changes[0] <= 1 < changes[1] < changes[2]


def test_warp_scales_within_limit_about_center():
    y, x = np.mgrid[:80, :120]
    disc = (np.hypot(y - 39.5, x - 59.5) < 20).astype(np.float32)[None]
    crop = RandOrientedCrop(64, warp=0.2).set_random_state(0)
    results = [crop(disc)[0] for _ in range(20)]
    areas = [result.sum() / disc.sum() for result in results]
    assert 1 / 1.2**2 < min(areas) < 0.95 < 1.05 < max(areas) < 1 / 0.8**2
    assert all(np.argwhere(result > 0.5).mean(0) == pytest.approx(31.5, abs=0.2) for result in results)


@pytest.mark.parametrize("transform", [RandOrientedCrop(80, 12, 0.22), RandScannerJitter(strength=1)])
@pytest.mark.parametrize("shape", [(228, 228), (96, 70), (9, 1)])
def test_numba_kernels_match_torch(transform, shape):
    tile = TILE[:, : shape[0], : shape[1]]
    for seed in range(4):
        result = transform.set_random_state(seed)(tile)
        assert np.abs(result - transform(tile.astype(np.float32), randomize=False)).max() < 0.52


@pytest.mark.parametrize("warp", [0, 0.22])
def test_crop_reads_only_within_span(warp):
    crop = RandOrientedCrop(80, 12, warp).set_random_state(0)
    margin = (300 - crop.span) // 2
    for _ in range(30):
        assert (
            np.abs(crop(TILE).astype(int) - crop(TILE[:, margin:-margin, margin:-margin], randomize=False)).max() <= 1
        )
