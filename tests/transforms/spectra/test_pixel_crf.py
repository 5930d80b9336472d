import numpy as np

from monai_ext.transforms import (
    ApplyPixelCRF,
)


def test_crf_corrects_outlier_and_excludes_other_sections_and_nan():
    coordinates = np.argwhere(np.ones((5, 5, 2))) + 1
    tumor = np.where(coordinates[:, 2] == 1, 0.8, 0.3)
    tumor[24], tumor[0] = 0.3, np.nan
    result = ApplyPixelCRF()(np.column_stack([1 - tumor, tumor]), coordinates)
    assert np.isnan(result[0]).all()
    np.testing.assert_array_equal(result[1:, 1] > 0.5, coordinates[1:, 2] == 1)
    order = np.random.default_rng(0).permutation(50)
    shifted = ApplyPixelCRF()(np.column_stack([1 - tumor, tumor])[order], coordinates[order][:, [1, 0, 2]] + 7)
    np.testing.assert_allclose(shifted, result[order], atol=1e-5)
