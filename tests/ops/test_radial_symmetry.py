import numpy as np
import pytest

from monai_ext.ops import radial_symmetry


@pytest.mark.parametrize("radius", [5, 12])
def test_response_peaks_only_at_bright_disc_center(radius):
    rows, columns = np.indices((90, 140))
    image = 1.0 * (np.hypot(rows - 30, columns - 40) < radius) - (np.hypot(rows - 30, columns - 100) < radius)
    image[65:75] = 1
    symmetry = radial_symmetry(image, (5, 12))
    assert np.unravel_index(symmetry.argmax(), image.shape) == (30, 40)
    assert max(symmetry[55:].max(), symmetry[:, 70:].max()) < 0.3 * symmetry.max()


def test_uniform_image_has_zero_response():
    assert not radial_symmetry(np.ones((20, 20)), (4,)).any()
