import numpy as np
import pytest
from scipy import ndimage

from monai_ext.metrics import find_nuclei, find_stain_regions
from monai_ext.phantoms import histology_phantom


@pytest.mark.parametrize("lab", [0, 2, 4])
def test_regions_match_phantom_annotations(lab):
    phantom = histology_phantom(160, lab=lab)
    regions = find_stain_regions(phantom.image)
    for name in ("nuclei", "haematoxylin"):
        assert 2 * (regions[name] & phantom.nuclei).sum() / (regions[name].sum() + phantom.nuclei.sum()) > 0.85
    stroma = phantom.tissue & ~phantom.nuclei
    assert stroma[regions["eosin"]].mean() > 0.99
    assert regions["eosin"][stroma].mean() > 0.5


def test_touching_nuclei_are_separated_and_fiber_is_excluded():
    rows, columns = np.indices((80, 100))
    stained = (np.hypot(rows - 25, columns - 30) < 9) | (np.hypot(rows - 25, columns - 46) < 9) | (abs(rows - 65) < 2)
    labels = find_nuclei(ndimage.gaussian_filter(stained * 1.0, 1), stained)
    assert {labels[25, 30], labels[25, 46]} == {1, 2}
    assert not labels[55:].any()


@pytest.mark.parametrize("value, size", [(255, 32), (0, 32), (120, 1)])
def test_uniform_image_has_empty_regions(value, size):
    assert not any(mask.any() for mask in find_stain_regions(np.full((3, size, size), value, np.uint8)).values())


def test_channel_last_image_is_rejected():
    with pytest.raises(ValueError, match=r"\(3, H, W\)"):
        find_stain_regions(np.zeros((8, 8, 3), np.uint8))
