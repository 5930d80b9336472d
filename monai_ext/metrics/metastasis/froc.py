"""The free-response ROC (FROC) of Camelyon16."""

from collections.abc import Sequence

import numpy as np
from monai.metrics import compute_froc_score
from scipy import ndimage

from monai_ext.metrics.metastasis.lesions import CONNECTIVITY

__all__ = ["FROCTargets", "froc_curve", "froc_score"]

DILATION_UM = 37.5
ITC_AXIS_UM = 275.0
FALSE_POSITIVE_RATES = (0.25, 0.5, 1, 2, 4, 8)


class FROCTargets:
    """The lesions of one slide that a detector must hit.

    The mask is dilated by 37.5 µm and its holes are filled. A lesion whose major axis is then under 275 µm counts as
    isolated tumor cells: it is not a target, and a detection in it is not a false positive.

    Args:
        mask: (H, W), true on tumor.
        cell_um: the cell size of `mask` in µm.
    """

    def __init__(self, mask: np.ndarray, cell_um: float) -> None:
        from skimage.measure import regionprops

        radius = DILATION_UM / cell_um
        offsets = np.arange(-int(radius), int(radius) + 1)
        dilated = mask.astype(bool)
        if dilated.any():  # a distance transform would need 30 bytes per cell
            disk = np.hypot(offsets[:, None], offsets) < radius
            dilated = ndimage.binary_fill_holes(ndimage.binary_dilation(dilated, disk))
        self.labels, _ = ndimage.label(dilated, CONNECTIVITY)
        major_axes = np.array([region.axis_major_length for region in regionprops(self.labels)])
        self.is_target = major_axes * cell_um >= ITC_AXIS_UM

    def match(self, cells: np.ndarray, scores: Sequence[float] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the highest score in each target lesion (0 if undetected), and the scores of the false positives.

        Args:
            cells: (N, 2), the row and column of each detection.
            scores: (N,), the positive score of each detection.
        """
        hit_labels, scores = self.labels[tuple(np.reshape(cells, (-1, 2)).astype(int).T)], np.asarray(scores, float)
        max_scores = np.zeros(len(self.is_target) + 1)
        np.maximum.at(max_scores, hit_labels, scores)
        return max_scores[1:][self.is_target], scores[hit_labels == 0]


def froc_curve(hits: np.ndarray, false_positives: np.ndarray, slides: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the false positives per slide and the sensitivity at each threshold, in descending order of threshold.

    `hits` and `false_positives` are scores from `FROCTargets.match`, and `slides` is the slide count. MONAI's
    `compute_froc_curve_data` takes quadratic time, and always drops the lowest score as if it were an undetected
    lesion's 0.
    """
    thresholds = np.unique(np.concatenate([hits[hits > 0], false_positives, [np.inf]]))[::-1]
    false_positive_counts, hit_counts = (
        len(scores) - np.searchsorted(np.sort(scores), thresholds) for scores in (false_positives, hits)
    )
    return false_positive_counts / slides, hit_counts / len(hits)


def froc_score(hits: np.ndarray, false_positives: np.ndarray, slides: int) -> float:
    """Return the mean sensitivity at 1/4, 1/2, 1, 2, 4 and 8 false positives per slide, or NaN if `hits` is empty."""
    if not len(hits):
        return float("nan")
    rates, sensitivity = froc_curve(hits, false_positives, slides)
    return float(compute_froc_score(rates[::-1], sensitivity[::-1], FALSE_POSITIVE_RATES))
