import numpy as np
import pytest
import torch
from scipy.optimize import minimize, nnls

from monai_ext.ops.stain.samples import sample_tissue
from monai_ext.ops.stain.separation import fit_macenko, fit_vahadane
from monai_ext.phantoms import SYNTHETIC_LABS, histology_phantom


def compute_angles(first, second):
    return np.degrees(np.arccos(np.clip((first * second).sum(0), -1, 1)))


@pytest.mark.parametrize("lab", range(len(SYNTHETIC_LABS)))
@pytest.mark.parametrize("fit", [fit_macenko, fit_vahadane])
def test_known_stains_are_recovered_in_order(fit, lab):
    phantom = histology_phantom(160, lab=lab)
    actual = fit(sample_tissue([torch.from_numpy(phantom.image)]))
    assert compute_angles(actual.stains, phantom.stains).max() < 5
    expected = np.percentile(phantom.concentrations[:, phantom.tissue], 99, axis=1)
    np.testing.assert_allclose(actual.max_concentrations, expected, rtol=0.15)


def test_vahadane_matches_scipy_minimum():
    phantom = histology_phantom(64)
    pixels = sample_tissue([torch.from_numpy(phantom.image)], 120)
    density = -np.log((pixels + 1.0) / 240)

    def normalize_columns(values):
        return values.reshape(3, 2) / np.linalg.norm(values.reshape(3, 2), axis=0)

    def compute_objective(values):
        stains = normalize_columns(values)
        shifted = density.T - 0.1 * np.linalg.pinv(stains).sum(0)  # turns the lasso into least squares
        concentrations = np.array([nnls(stains, pixel)[0] for pixel in shifted]).T
        return np.square(density - stains @ concentrations).sum() / 2 + 0.1 * concentrations.sum()

    expected = normalize_columns(minimize(compute_objective, phantom.stains.ravel()).x)
    assert compute_angles(fit_vahadane(pixels).stains, expected).max() < 0.2
    assert compute_angles(fit_macenko(pixels).stains, expected).max() > 1
