import math

import numpy as np
import pytest

from monai_ext.metrics import nmi_spread, normalized_median_intensity, score_normalization
from monai_ext.phantoms import histology_phantom


def test_nmi_is_median_over_95th_percentile_inside_mask():
    intensity = np.r_[np.arange(50, 151), [250] * 20][None]
    image = np.stack([intensity - 5, intensity, intensity + 5]).astype(np.uint8)
    assert normalized_median_intensity(image, intensity < 200) == pytest.approx(100 / 145)
    assert math.isnan(normalized_median_intensity(image, intensity > 200))


def test_nmi_spread_ignores_nan():
    assert nmi_spread([0.4, math.nan, 0.5, 0.6]) == pytest.approx({"mean": 0.5, "sd": 0.1, "cv": 0.2})
    assert math.isnan(nmi_spread([0.4])["sd"])


def test_uniform_output_has_unit_nmi_and_low_ssim():
    image = histology_phantom(96).image
    scores = score_normalization(image, np.full_like(image, 128))
    assert scores["nmi_nuclei"] == scores["nmi_eosin"] == 1  # so the regions came from the original
    assert scores["ssim"] < 0.4
    assert score_normalization(image, image)["ssim"] == pytest.approx(1)


def test_float_image_is_rejected():
    image = histology_phantom(32).image
    with pytest.raises(ValueError, match="uint8"):
        score_normalization(image, image / 255)
