from dataclasses import replace

import numpy as np
import pytest
import shapely
from scipy import ndimage
from scipy.spatial.distance import pdist

from monai_ext.data import SlideHeatmap
from monai_ext.metrics import (
    find_lesions,
)


def create_smooth_noise(seed, shape=(200, 260)):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 6)
    return field / field.std()


def test_lesion_geometry_matches_cells():
    tumor = (create_smooth_noise(1, (60, 80)) / 4 + 0.45).clip(0, 1).astype(np.float32)
    tumor[np.unravel_index(tumor.argmax(), tumor.shape)] = 0
    heatmap = SlideHeatmap(tumor, tumor > -1, np.array([64.0, 32.0]), np.array([0.25, 0.5]), (3840, 2560))
    lesions = find_lesions(heatmap)
    assert sum(lesion.cells.sum() for lesion in lesions) == (tumor > 0.5).sum()
    assert [lesion.score for lesion in lesions] == sorted((lesion.score for lesion in lesions), reverse=True)
    y, x = (np.indices(tumor.shape) + 0.5) * heatmap.step[:, None, None]
    for lesion in lesions:
        polygon = lesion.outline(heatmap)
        inside = shapely.contains_xy(polygon, x, y)
        assert polygon.is_valid
        assert np.array_equal(inside[lesion.window], lesion.cells)
        assert polygon.contains(shapely.Point(lesion.point[::-1]))
        assert lesion.outline(replace(heatmap, origin=(10, 20))).bounds[0] == polygon.bounds[0] - 20
        assert lesion.area_mm2 == pytest.approx(polygon.area * 0.25 * 0.5 / 1e6)
        assert lesion.diameter_mm == pytest.approx((pdist(np.argwhere(inside)).max(initial=0) + 1) * 0.016)
