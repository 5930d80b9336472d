"""The scores of a salient-object segmentation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from monai_ext.metrics.roc import compute_roc_curve
from monai_ext.metrics.scoring import Scoring, Table, compute_defined_mean

__all__ = ["SaliencyScoring", "f_measure", "roc_curve"]

FALSE_POSITIVE_RATES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
THRESHOLD_COUNT = 4096


def f_measure(pred: np.ndarray, truth: np.ndarray, beta_squared: float = 1.0) -> float:
    """Compute the weighted harmonic mean of precision and recall of two boolean masks; 1 if both are empty."""
    total = beta_squared * np.count_nonzero(truth) + np.count_nonzero(pred)
    return (1 + beta_squared) * np.count_nonzero(pred & truth) / total if total else 1.0


def roc_curve(probability: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute false and true positive rates at 4,096 decreasing thresholds. `truth` must contain both classes.

    The curve runs from (0, 0) to (1, 1).
    """
    levels = ((1 - probability.clip(0, 1)) * (THRESHOLD_COUNT - 1)).round().astype(np.int32)
    curve = compute_roc_curve(levels, truth)
    false_positive_rate, true_positive_rate = np.pad(curve, [(0, 0), (0, THRESHOLD_COUNT + 1 - curve.shape[1])], "edge")
    return false_positive_rate, true_positive_rate


class SaliencyScoring(Scoring):
    """Score an item's class probabilities ``pred``, (2, H, W), against its ``label``. Scores are means over images.

    If an item has ``plain``, it holds the network's probabilities, and ``pred`` those after the active contour.

    Args:
        use_contour: compute the primary scores after the active contour instead of before it.
    """

    def __init__(self, use_contour: bool = False) -> None:
        self.key = "pred" if use_contour else "plain"
        self.descriptions = {
            "f1": "F-measure with beta² = 1, at a probability of 0.5.",
            "mae": "Mean absolute difference between the probability and the mask.",
            "f_0.3": "F-measure with beta² = 0.3, at a probability of 0.5.",
            "auc": "Area under an image's ROC curve.",
            "f1_without_contour": "Without the active contour" + ("." if use_contour else ", as this run predicts."),
            "f1_with_contour": "After the active contour" + (", as this run predicts." if use_contour else "."),
        }

    def case(self, item: Mapping[str, Any]) -> dict[str, float]:
        indices = item["label"].cpu().numpy()[0]
        is_labeled = indices >= 0 if indices.min() < 0 else ...
        if not (label := indices[is_labeled] > 0).size:
            return {}
        probabilities = {key: item[key].cpu().numpy()[1][is_labeled] for key in ("pred", "plain") if key in item}
        probability = probabilities.get(self.key, probabilities["pred"])
        row = {
            "f1": f_measure(probability > 0.5, label),
            "mae": float(np.abs(probability - label).mean()),
            "f_0.3": f_measure(probability > 0.5, label, 0.3),
        }
        if "plain" in probabilities:
            row["f1_without_contour"] = f_measure(probabilities["plain"] > 0.5, label)
            row["f1_with_contour"] = f_measure(probabilities["pred"] > 0.5, label)
        has_both_classes = label.any() and not label.all()
        fpr, tpr = roc_curve(probability, label) if has_both_classes else np.full((2, 2), np.nan)
        row["auc"] = float(np.trapezoid(tpr, fpr))
        return row | {f"tpr_at_{rate}": float(np.interp(rate, fpr, tpr)) for rate in FALSE_POSITIVE_RATES}

    def summary(self, table: Table) -> dict[str, float]:
        return {name: compute_defined_mean(table[name]) for name in self.descriptions if name in table}
