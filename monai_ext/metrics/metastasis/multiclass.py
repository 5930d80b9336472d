"""The scores of a patch classifier with any classes."""

from collections.abc import Sequence

import numpy as np

from monai_ext.metrics.metastasis.binary import binary_auc
from monai_ext.metrics.scoring import Table, compute_defined_mean, safe_divide


def select_patch_predictions(table: Table, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) class indices and the (N, classes) probabilities of the rows of `table` that are patches."""
    is_patch = ~np.isnan(table["label"])
    probabilities = np.column_stack([table[f"probability_{name}"][is_patch] for name in classes])
    return table["label"][is_patch].astype(int), probabilities


def compute_class_scores(labels: np.ndarray, probabilities: np.ndarray) -> list[dict[str, float]]:
    """Return the patch count, AUC, F1, sensitivity and precision of each class against the others."""
    rows, predictions = [], probabilities.argmax(1)
    for index, scores in enumerate(probabilities.T):
        actual, predicted = labels == index, predictions == index
        correct_count = (actual & predicted).sum()
        rows.append(
            {
                "patches": int(actual.sum()),
                "auc": binary_auc(actual, scores),
                "f1": safe_divide(2 * correct_count, actual.sum() + predicted.sum()),
                "sensitivity": safe_divide(correct_count, actual.sum()),
                "precision": safe_divide(correct_count, predicted.sum()),
            }
        )
    return rows


def compute_multiclass_scores(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Return the AUC, F1 and sensitivity averaged over the classes, and the accuracy."""
    rows = compute_class_scores(labels, probabilities)
    auc, f1, sensitivity = (compute_defined_mean([row[name] for row in rows]) for name in ("auc", "f1", "sensitivity"))
    accuracy = safe_divide((probabilities.argmax(1) == labels).sum(), len(labels))
    return {"auc": auc, "f1": f1, "accuracy": accuracy, "balanced_accuracy": sensitivity}
