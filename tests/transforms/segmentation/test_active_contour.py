import numpy as np

from monai_ext.transforms import ActiveContour


def test_downsampled_contour_reaches_edge_beyond_band():
    rows, columns = np.indices((400, 300))
    distance = np.hypot(rows - 200, columns - 150)[None]
    initial, image = np.where(distance < 85, 0.6, 0.4).astype(np.float32), (distance < 100).astype(np.float32)
    result = ActiveContour(max_side=100)(initial, image)
    assert ((result > 0.5) != image).sum() < 0.15 * ((initial > 0.5) != image).sum()
