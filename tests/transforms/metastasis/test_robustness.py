import pytest
from scipy import ndimage

from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import MacenkoNormalize, RandScanArtifacts, RandStainNormalize, ReinhardNormalize

TILE = histology_phantom(64, noise=4).image


def test_each_normalizer_is_drawn_and_some_images_are_unchanged():
    normalizers = [MacenkoNormalize(), ReinhardNormalize()]
    transform = RandStainNormalize(normalizers, prob=0.6).set_random_state(0)
    expected = {image.tobytes() for image in (TILE, *(normalizer(TILE) for normalizer in normalizers))}
    assert {transform(TILE).tobytes() for _ in range(20)} == expected


def test_scan_artifacts_remove_detail_and_keep_colors():
    transform = RandScanArtifacts(prob=1, max_sigma=2).set_random_state(0)
    original, degraded = TILE.astype(float), transform(TILE).astype(float)
    assert ndimage.laplace(degraded[1]).std() < 0.7 * ndimage.laplace(original[1]).std()
    assert degraded.mean((1, 2)) == pytest.approx(original.mean((1, 2)), abs=1.5)
