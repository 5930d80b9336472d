from functools import partial

import numpy as np
import pytest
from skimage.transform import downscale_local_mean

from monai_ext.data import InputError, ScaledSlide, open_slide
from monai_ext.phantoms import histology_phantom
from tests.slide_files import write_slide

IMAGE = histology_phantom((600, 800)).image
write_phantom = partial(write_slide, pixels=IMAGE, mpp=(0.5, 0.5))


def test_level_within_tolerance_is_not_resampled(tmp_path):
    slide = open_slide(write_phantom(tmp_path / "slide.tif"))
    scaled = ScaledSlide(slide, 0.97)
    assert scaled.scale.tolist() == [2, 2]
    assert np.array_equal(scaled.read((10, 20), (50, 60)), slide.read((20, 40), (50, 60), 1))


def test_anisotropic_slide_is_resampled_per_axis(tmp_path):
    scaled = ScaledSlide(open_slide(write_phantom(tmp_path / "slide.tif", mpp=(0.5, 0.3))), 1.5)
    assert scaled.shape == (200, 160)
    expected = downscale_local_mean(IMAGE, (1, 3, 5))
    assert np.abs(scaled.read((0, 0), scaled.shape) - expected)[:, 3:-3, 3:-3].mean() < 3


@pytest.mark.parametrize("mpp", [0.3, 0.8, 1.0, 1.3])
def test_regions_are_seamless_at_fractional_downsamples(tmp_path, mpp):
    scaled = ScaledSlide(open_slide(write_phantom(tmp_path / "slide.tif", pixels=IMAGE[:, :599, :797])), mpp)
    full_region, subregion = scaled.read((0, 0), (200, 300)), scaled.read((77, 203), (100, 90))
    assert np.abs(full_region[:, 77:177, 203:293] - subregion.astype(int)).max() <= 1


def test_missing_or_implausible_mpp_is_rejected(tmp_path):
    slide = open_slide(write_phantom(tmp_path / "slide.tif", mpp=None))
    with pytest.raises(InputError, match=r"slide\.tif: .* --set mpp="):
        ScaledSlide(slide, 1.0)
    with pytest.raises(InputError, match="not a magnification"):
        ScaledSlide(slide, 1.0, 40)
    with pytest.raises(InputError, match="too coarse"):
        ScaledSlide(slide, 1.0, 10)
    assert ScaledSlide(slide, 1.0, 0.25).shape == (150, 200)
