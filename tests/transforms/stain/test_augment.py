import numpy as np
import pytest

from monai_ext.data import InputError
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import RandHSLJitter, RandStainJitter, RandStainJitterd

PHANTOM = histology_phantom(64)
BATCH = np.stack([PHANTOM.image] * 40)


def test_stain_jitter_scales_stains_independently_and_preserves_background():
    results = RandStainJitter(1, scale=0.3, shift=0).set_random_state(0)(BATCH)
    concentrations = np.einsum("sc,bchw->bshw", np.linalg.pinv(PHANTOM.stains), -np.log(results / 240))
    gains = concentrations.sum((2, 3)) / PHANTOM.concentrations.sum((1, 2))
    np.testing.assert_allclose([gains.min(0), gains.max(0)], [[0.7, 0.7], [1.3, 1.3]], atol=0.07)
    assert abs(np.corrcoef(gains.T)[0, 1]) < 0.4
    is_background = PHANTOM.concentrations.sum(0) == 0
    assert np.array_equal(results[..., is_background], BATCH[..., is_background])


def test_hsl_jitter_applies_one_lightness_offset_per_image():
    def compute_lightness(images):
        return (images.max(1) / 255 + images.min(1) / 255)[:, PHANTOM.nuclei] / 2

    shifts = compute_lightness(RandHSLJitter(1, lightness=0.1).set_random_state(0)(BATCH)) - compute_lightness(BATCH)
    assert shifts.std(1).max() < 0.003
    np.testing.assert_allclose([shifts.min(), shifts.max()], [-0.1, 0.1], atol=0.015)


@pytest.mark.parametrize(
    "transform", [RandStainJitter(0), RandStainJitter(1, 0, 0), RandHSLJitter(0), RandHSLJitter(1, 0, 0)]
)
def test_zero_probability_or_magnitude_is_identity(transform):
    assert np.array_equal(transform(PHANTOM.image), PHANTOM.image)


def test_keys_share_random_parameters():
    result = RandStainJitterd(["a", "b"], 1).set_random_state(0)({"a": BATCH[:2], "b": BATCH[:2]})
    assert np.array_equal(result["a"], result["b"])
    assert not np.array_equal(*result["a"])


def test_out_of_range_limit_is_rejected():
    with pytest.raises(InputError, match="lightness must be from 0 to 1, got 25"):
        RandHSLJitter(lightness=25)
