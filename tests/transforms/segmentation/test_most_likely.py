import numpy as np
import pytest

from monai_ext.transforms import (
    MostLikelyClass,
)


@pytest.mark.parametrize("class_count", [2, 5])
def test_most_likely_class_equals_argmax_including_ties(class_count):
    scores = np.random.default_rng(0).integers(4, size=(class_count, 9, 9, 9)).astype(np.float32)
    np.testing.assert_array_equal(MostLikelyClass()(scores)[0], scores.argmax(0))
