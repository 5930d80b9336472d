import numpy as np
import pytest
from scipy import ndimage
from skimage.filters import threshold_otsu

from monai_ext.data import read_picture
from monai_ext.ops import tissue_mask
from monai_ext.ops.stain.tissue_loops import invert_small_components
from monai_ext.ops.stain.tissue_mask import compute_otsu_thresholds
from monai_ext.phantoms import histology_phantom


@pytest.mark.parametrize("glass_fraction", [0, 0.5, 0.95])
def test_mask_matches_tissue_for_any_background_fraction(glass_fraction):
    phantom = histology_phantom((200, 260), glass_fraction=glass_fraction)
    mask = tissue_mask(phantom.image)
    assert (mask & phantom.tissue).sum() / (mask | phantom.tissue).sum() > 0.88


def test_local_threshold_detects_light_tissue_next_to_dark_tissue():
    image = np.full((3, 256, 512), 250, np.uint8)
    image[:, 20:236, 20:200] = np.reshape([110, 60, 140], (3, 1, 1))
    image[:, 90:170, 380:460] = np.reshape([238, 210, 230], (3, 1, 1))
    image += np.random.default_rng(0).integers(0, 5, image.shape, np.uint8)
    assert tissue_mask(image)[90:170, 380:460].all()
    assert tissue_mask(image, window=2048)[90:170, 380:460].mean() < 0.5


@pytest.mark.parametrize("ink", [(40, 165, 135), (30, 60, 160), (25, 25, 28), (215, 35, 55), (0, 0, 0)])
def test_ink_and_small_components_are_excluded(ink):
    image = np.full((3, 128, 256), 240, np.uint8)
    image[:, :, :100] = histology_phantom((128, 100), glass_fraction=0).image
    image[:, 20:100, 150:190] = np.reshape(ink, (3, 1, 1))
    image[:, 5:8, 220:223] = image[:, 5:8, 20:23]
    mask = tissue_mask(image)
    assert mask[:, :100].mean() > 0.99
    assert not mask[:, 100:].any()


@pytest.mark.parametrize("shape", [(1, 1), (3, 500)])
def test_small_blank_image_has_empty_mask(shape):
    assert not tissue_mask(np.full((3, *shape), 255, np.uint8)).any()


def test_real_background_and_ink_are_excluded(real_data):
    directory = real_data / "pathology/awkward-tiles"
    for path in [*directory.glob("no-tissue*"), directory / "almost-white-1.png"]:
        assert tissue_mask(read_picture(path)[:3]).mean() < 0.002, path
    red_pen = tissue_mask(read_picture(directory / "very-low-nuclei-score-red-pen-level1.png")[:3])
    assert red_pen[380:, 180:420].mean() < 0.02


@pytest.mark.parametrize("seed", range(20))
def test_components_match_scipy_and_otsu_matches_scikit_image(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 60, 2)) < rng.uniform(0.1, 0.6)
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    expected = mask & (np.bincount(labels.ravel()) >= 9)[labels]
    invert_small_components(mask, True, 9)
    assert np.array_equal(mask, expected)
    counts = rng.integers(1, 100, 50)
    assert compute_otsu_thresholds(counts, np.arange(50.0)) == threshold_otsu(hist=counts) + 0.5


@pytest.mark.parametrize("transform", [np.fliplr, np.flipud, np.transpose])
def test_mask_is_equivariant_to_flips_and_transposition(transform):
    image = histology_phantom((192, 256), glass_fraction=0.5).image
    assert (
        tissue_mask(np.stack([transform(channel) for channel in image])) != transform(tissue_mask(image))
    ).mean() < 1e-3
