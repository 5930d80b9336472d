import numpy as np
import pytest

from monai_ext.data import InputError
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import SeparateStains


@pytest.mark.parametrize("pass_stains", [True, False])
def test_known_concentrations_are_recovered(pass_stains):
    phantom = histology_phantom(96, lab=1)
    actual = SeparateStains(3 * phantom.stains if pass_stains else None)(phantom.image)
    assert actual.dtype == np.float32
    assert np.abs(actual - phantom.concentrations).mean() < (0.02 if pass_stains else 0.05)


def test_background_tile_has_zero_concentrations():
    tile = histology_phantom(48).image
    actual = SeparateStains()(np.stack([np.full_like(tile, 240), tile]))
    assert actual[0].max() == 0
    assert np.array_equal(actual[1], SeparateStains()(tile))


@pytest.mark.parametrize("stains", [np.ones((3, 2)), np.eye(3)[:2]])
def test_invalid_stain_matrix_is_rejected(stains):
    with pytest.raises(InputError, match="linearly independent columns"):
        SeparateStains(stains)
