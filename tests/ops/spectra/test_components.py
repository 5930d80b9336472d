import numpy as np
import pytest
import torch

from monai_ext.ops.spectra.components import compute_principal_components


@pytest.mark.parametrize("shape", [(150, 300), (300, 150)])
def test_randomized_components_match_exact_svd(shape):
    spectra = torch.randn(shape) * 0.8 ** torch.arange(shape[1]) + 2
    exact = torch.linalg.svd(spectra - spectra.mean(0), full_matrices=False).Vh[:5]
    np.testing.assert_allclose((compute_principal_components(spectra, 5)[1] * exact).sum(1).abs(), 1, atol=1e-4)
