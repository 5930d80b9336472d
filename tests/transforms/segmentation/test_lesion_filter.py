import numpy as np
import pytest

from monai_ext.transforms import DropUnsureLesions


@pytest.mark.parametrize("shape", [(1, -1), (-1, 1, 1)])
def test_only_lesions_below_min_peak_are_removed(shape):
    def make_probabilities(lesion):
        return np.stack([1 - np.reshape(lesion, shape), np.reshape(lesion, shape)])

    result = DropUnsureLesions(0.98)(make_probabilities([0.6, 0.99, 0.7, 0.3, 0.9, 0.97, 0.1]))
    np.testing.assert_allclose(result, make_probabilities([0.6, 0.99, 0.7, 0.3, 0, 0, 0.1]))
