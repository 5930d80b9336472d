import numpy as np
import pytest

from monai_ext.phantoms import histology_phantom


def test_seed_determines_geometry_and_lab_determines_colors():
    first, repeated, other_lab = (histology_phantom((64, 90), seed=3, lab=lab) for lab in (0, 0, 2))
    assert np.array_equal(first.image, repeated.image)
    assert np.array_equal(first.nuclei, other_lab.nuclei)
    assert np.abs(first.image.astype(int) - other_lab.image).mean() > 5
    assert not np.array_equal(first.nuclei, histology_phantom((64, 90), seed=4).nuclei)


def test_annotations_match_image():
    phantom = histology_phantom(128, glass_fraction=0.3, noise=0)
    unmixed = np.linalg.lstsq(phantom.stains, -np.log(phantom.image.reshape(3, -1) / 240))[0]
    assert np.abs(unmixed - phantom.concentrations.reshape(2, -1)).max() < 0.05
    assert phantom.tissue.mean() == pytest.approx(0.7, abs=0.01)
    assert phantom.concentrations[0, phantom.nuclei].mean() > 5 * phantom.concentrations[0, ~phantom.nuclei].mean()
