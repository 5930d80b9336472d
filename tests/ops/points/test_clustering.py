import numpy as np
import pytest
from sklearn.cluster import DBSCAN

from monai_ext.ops.points.clustering import cluster_by_density


@pytest.mark.parametrize(("point_count", "min_count"), [(1, 1), (2, 4), (400, 1), (400, 4), (400, 6)])
def test_labels_equal_those_of_scikit_learn(point_count, min_count):
    points = np.random.default_rng(0).random((point_count, 2))
    expected = DBSCAN(0.055, min_samples=min_count).fit_predict(points)
    assert expected.max() > 5 or point_count < 400
    np.testing.assert_array_equal(cluster_by_density(points, 0.055, min_count), expected)
