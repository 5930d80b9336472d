import numpy as np
from matplotlib.figure import Figure

from monai_ext.visualize.lesions import draw_mask_contour, find_largest_false_positives, shade_ignored_pixels


def test_largest_false_positives_exclude_lesion_cases_and_true_negatives():
    table = {"lesions": np.array([1, 0, 0, 0]), "predicted_pixels": np.array([900, 5, 0, 70])}
    assert find_largest_false_positives(table, 1) == [3]
    assert find_largest_false_positives(table, 4) == [3, 1]


def test_mask_contour_follows_pixel_edges_at_image_border():
    mask, axes = np.zeros((4, 6), bool), Figure().subplots()
    mask[:2, 3:] = True
    draw_mask_contour(axes, mask, "red", 1.0)
    assert axes.collections[0].get_paths()[0].get_extents().extents.tolist() == [2.5, -0.5, 5.5, 1.5]


def test_only_ignored_pixels_are_hatched():
    axes = Figure().subplots()
    shade_ignored_pixels(axes, np.array([[0, 1, -1, -1], [0, 1, -1, -1]]))
    (path,) = axes.collections[0].get_paths()
    assert path.get_extents().extents.tolist() == [1.5, -0.5, 3.5, 1.5]
