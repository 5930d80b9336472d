import numpy as np
import pytest

from monai_ext.transforms import (
    RandFancyPCA,
)


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_fancy_pca_scales_leading_eigenvalues(shape):
    spectra = np.random.default_rng(0).normal(5, 1, shape)
    augmented = RandFancyPCA(spectra, components=3, factors=(1.7, 1.7), prob=1)(spectra)
    before, after = (np.linalg.eigvalsh(np.cov(values.T))[::-1][:6] for values in (spectra, augmented))
    np.testing.assert_allclose(after, before * [1.7, 1.7, 1.7, 1, 1, 1], rtol=1e-4)
    np.testing.assert_allclose(RandFancyPCA(spectra, prob=0)(spectra), spectra, rtol=1e-6)
