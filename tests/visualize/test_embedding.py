import numpy as np
import pytest
from scipy.spatial import KDTree

from monai_ext.visualize import plot_feature_embedding


@pytest.mark.parametrize("channel_count", [1, 80])
def test_embedding_separates_classes_and_keeps_rare_class(channel_count):
    labels = np.repeat([0, 1, 2, -1], [3000, 3000, 10, 50])
    features = np.random.default_rng(0).normal(size=(len(labels), channel_count)) + 12 * labels[:, None]
    features[:100] = np.nan
    scatter = plot_feature_embedding(features, labels, ["a", "b", "$c"], max_points=60).axes[0].collections[0]
    points, colors = scatter.get_offsets(), scatter.get_facecolors()
    assert sorted(np.unique(colors, axis=0, return_counts=True)[1]) == [10, 25, 25]
    np.testing.assert_array_equal(colors[KDTree(points).query(points, 2)[1][:, 1]], colors)


@pytest.mark.parametrize("features", [np.eye(15), np.ones((40, 3)), np.full((40, 3), np.nan), np.empty((0, 3))])
def test_too_few_distinct_samples_give_no_figure(features):
    assert plot_feature_embedding(features, np.arange(len(features)) % 2, ["a", "b"]) is None
