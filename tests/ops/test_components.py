import numpy as np
import pytest
from scipy import ndimage

from monai_ext.ops.components import find_bounding_box, label_foreground_pixels


@pytest.mark.parametrize("row_count", [1, 2, 7, 11])
@pytest.mark.parametrize("density", [0, 0.02, 0.12])
def test_slabs_give_the_components_and_box_of_scipy(monkeypatch, row_count, density):
    monkeypatch.setattr("monai_ext.ops.components.SLAB_PIXELS", row_count * 90)
    mask = np.pad(np.random.default_rng(0).random((20, 7, 6)) < density, [(1, 2), (2, 0), (1, 3)])
    np.testing.assert_array_equal(label_foreground_pixels(mask), ndimage.label(mask, np.ones((3, 3, 3)))[0][mask])
    assert [find_bounding_box(mask)] == (ndimage.find_objects(mask.view(np.uint8)) or [()])
