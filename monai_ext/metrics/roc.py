"""The ROC curve that every modality's scores and figures use."""

import numpy as np


def compute_roc_curve(ranks: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the false and true positive rates, (2, N), starting at (0, 0). The rate of an absent class stays 0.

    It takes linear time, where scikit-learn's sorts the scores, so it also serves the pixels of an image.

    Args:
        ranks: non-negative integers, lower for a higher score; see `rank_scores`.
        is_positive: the Boolean label of each rank.
        weights: the weight of each sample; by default 1.
    """
    counts: np.ndarray = np.bincount((2 * ranks + is_positive).ravel(), weights)
    totals = np.pad(counts, (2, len(counts) % 2)).reshape(-1, 2).cumsum(0)
    return (totals / np.where(totals[-1] > 0, totals[-1], 1)).T


def rank_scores(scores: np.ndarray) -> np.ndarray:
    """Return the dense rank of `scores`: 0 for the highest score, 1 for the next distinct one, and so on."""
    return np.unique(-scores, return_inverse=True)[1]
