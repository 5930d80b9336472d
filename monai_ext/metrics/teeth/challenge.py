"""The three scores of 3DTeethSeg'22 as its evaluation script computes them, which differs from its description."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

MISSED_TOOTH_FACTOR = 5
MAX_IDENTIFIED_DISTANCE = 0.5


def compute_challenge_scores(points: np.ndarray, target: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return one jaw's localization (TLA), segmentation (TSA) and identification (TIR) scores.

    Args:
        points: the vertices in mm, (V, 3).
        target: the reference FDI number of each vertex. Vertices with -1 are ignored.
        labels: the predicted FDI number of each vertex.
    """
    points, labels, target = (values[target >= 0] for values in (points, labels, target))
    scores = {"challenge_tla": 0.0, "challenge_tsa": float(((target > 0) == (labels > 0)).mean()), "challenge_tir": 0.0}
    if not labels.any():
        return scores
    target_numbers, predicted_numbers = (np.unique(values[values > 0]) for values in (target, labels))
    teeth = [points[target == number] for number in target_numbers]
    centers = np.array([tooth.mean(0) for tooth in teeth])
    predicted_centers = np.array([points[labels == number].mean(0) for number in predicted_numbers])
    # Per axis, the root of the sum of squares, so it grows with the vertex count.
    sizes = np.array([tooth.std(0) * np.sqrt(len(tooth)) for tooth in teeth]).clip(1e-9)
    rows, columns = linear_sum_assignment(cdist(centers, predicted_centers))
    errors = MISSED_TOOTH_FACTOR * np.linalg.norm(sizes, axis=1)
    errors[rows] = np.linalg.norm((centers[rows] - predicted_centers[columns]) / sizes[rows], axis=1)
    is_identified = (errors[rows] < MAX_IDENTIFIED_DISTANCE) & (target_numbers[rows] == predicted_numbers[columns])
    return scores | {"challenge_tla": float(np.exp(-errors.mean())), "challenge_tir": float(is_identified.mean())}
