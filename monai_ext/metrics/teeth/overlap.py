"""Metrics that compare one jaw's predicted labels with its reference labels."""

import numpy as np
from scipy.optimize import linear_sum_assignment

__all__ = ["box_average_precision", "tooth_scores"]

MISSED_TOOTH_DISTANCE = 5.0  # in units of tooth size


def tooth_scores(points: np.ndarray, truth: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Compute the scores that `TeethScoring` describes.

    Args:
        points: the vertices, (V, 3).
        truth: the reference FDI number of each vertex. Vertices with -1 are ignored.
        labels: the predicted FDI number of each vertex.
    """
    if (truth < 0).any():
        points, labels, truth = (values.compress(truth >= 0, 0) for values in (points, labels, truth))
    classes = np.flatnonzero(np.bincount(np.r_[0, truth, labels]))
    class_lookup = np.searchsorted(classes, np.arange(classes[-1] + 1))
    target_class, predicted_class = class_lookup[truth], class_lookup[labels]
    class_count, axes = len(classes), points.T.copy()
    pair_index = target_class * class_count + predicted_class
    confusion = np.bincount(pair_index, minlength=class_count**2).reshape(class_count, class_count)
    target_sizes, predicted_sizes = confusion.sum(1), confusion.sum(0)
    ious = confusion / (target_sizes[:, None] + predicted_sizes - confusion).clip(1)
    target, predicted = (np.flatnonzero(sizes[1:]) + 1 for sizes in (target_sizes, predicted_sizes))

    matched_ious = np.zeros(len(target))
    rows, columns = linear_sum_assignment(ious[np.ix_(target, predicted)], maximize=True)
    matched_ious[rows] = ious[target[rows], predicted[columns]]

    target_centers, predicted_centers = (
        np.stack([np.bincount(index, axis, class_count) for axis in axes], 1) / sizes[:, None].clip(1)
        for index, sizes in ((target_class, target_sizes), (predicted_class, predicted_sizes))
    )
    squares = sum((axis - centers[target_class]) ** 2 for axis, centers in zip(axes, target_centers.T, strict=True))
    variance = np.bincount(target_class, squares, class_count) / target_sizes.clip(1)
    distances = np.linalg.norm(target_centers[target, None] - predicted_centers[predicted], axis=2)
    distances = (distances / (2 * np.sqrt(variance[target, None])).clip(1e-9)).clip(max=MISSED_TOOTH_DISTANCE)
    # The square root prevents one missed tooth from shifting a whole sequence of matches.
    rows, columns = linear_sum_assignment(np.sqrt(distances))
    errors, is_identified = np.full(len(target), MISSED_TOOTH_DISTANCE), np.zeros(len(target), bool)
    errors[rows] = distances[rows, columns]
    is_identified[rows] = (errors[rows] < 0.5) & (target[rows] == predicted[columns])

    true_positives = confusion.diagonal()
    scores = {
        "tooth_iou": matched_ious.mean(),
        "identification": is_identified.mean(),
        "miou": ious.diagonal()[target_sizes + predicted_sizes > 0].mean(),
        "numbered_iou": ious.diagonal()[target].mean(),
        "precision": (true_positives / predicted_sizes.clip(1))[target_sizes + predicted_sizes > 0].mean(),
        "recall": (true_positives / target_sizes.clip(1))[target_sizes > 0].mean(),
        "centre_error": errors.mean(),
        "segmentation": (2 * matched_ious / (1 + matched_ious)).mean(),
        "gingiva_accuracy": ((truth > 0) == (labels > 0)).mean(),
        "teeth": len(target),
        "missed_teeth": (matched_ious < 0.25).sum(),
        "false_teeth": len(predicted) - (matched_ious >= 0.25).sum(),
    }
    return {name: float(value) for name, value in scores.items()}


def box_average_precision(overlaps: np.ndarray, confidence: np.ndarray, threshold: float) -> float:
    """Return the interpolated average precision at IoU `threshold`, given the IoU `overlaps` (predicted, target)."""
    is_unmatched, true_positives = np.ones(overlaps.shape[1], bool), []
    for row in overlaps[np.argsort(-confidence, kind="stable")]:
        best = (row * is_unmatched).argmax()
        true_positives.append(bool(is_unmatched[best] and row[best] >= threshold))
        is_unmatched[best] &= not true_positives[-1]
    precision = np.cumsum(true_positives) / np.arange(1, len(true_positives) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1] @ true_positives / overlaps.shape[1])
