"""AUC, balanced accuracy and F1 of one prediction per slide."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.data import InputError
from monai_ext.metrics.roc import compute_roc_curve, rank_scores
from monai_ext.metrics.scoring import Scoring, Table, compute_defined_mean, safe_divide

__all__ = ["SlideScoring"]


class SlideScoring(Scoring):
    """Scores of slides with a class name in ``label`` and class probabilities in ``pred``.

    Args:
        classes: the class names, in the order of the probabilities.
    """

    descriptions = {  # noqa: RUF012
        "auc": "Area under the ROC curve of each class against the others, averaged over the classes",
        "balanced_accuracy": "The fraction of a class's slides predicted correctly, averaged over the classes",
        "f1": "F1 of each class against the others, averaged over the classes",
        "accuracy": "The fraction of all slides that are predicted correctly",
    }
    leading_scores = 2

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self._indices = {name.casefold(): index for index, name in enumerate(classes)}

    def get_class_index(self, case: Mapping[str, Any]) -> int:
        """Return the index of the ``label`` of `case`, ignoring letter case."""
        if case["label"].casefold() not in self._indices:
            raise InputError(f"{case['name']}: label {case['label']!r} is not one of the run's classes {self.classes}")
        return self._indices[case["label"].casefold()]

    def case(self, item: Mapping[str, Any]) -> dict[str, Any]:
        probabilities, label_index = item["pred"].tolist(), self.get_class_index(item)
        return {
            "label": self.classes[label_index],
            "prediction": self.classes[int(np.argmax(probabilities))],
            "patches": item["image"].shape[1],
            **{f"probability_{name}": value for name, value in zip(self.classes, probabilities, strict=True)},
        }

    def summary(self, table: Table) -> dict[str, float]:
        scores = self._compute_class_scores(table)
        has_several_classes = np.count_nonzero(scores["slides"]) > 1  # otherwise a constant prediction would score 1
        return {
            "auc": compute_defined_mean(scores["auc"]),
            "balanced_accuracy": compute_defined_mean(scores["sensitivity"]) if has_several_classes else np.nan,
            "f1": compute_defined_mean(scores["f1"]) if has_several_classes else np.nan,
            "accuracy": float(np.mean(table["label"] == table["prediction"])),
        }

    def tables(self, table: Table) -> dict[str, Sequence[Mapping[str, Any]]]:
        scores = self._compute_class_scores(table)
        rows = zip(self.classes, *scores.values(), strict=True)
        return {"Classes": [dict(zip(("class", *scores), row, strict=True)) for row in rows]}

    def compute_confusion(self, table: Table) -> np.ndarray:
        """Return the confusion matrix, indexed by true class and predicted class."""
        labels, predictions = (np.equal.outer(self.classes, table[key]).astype(int) for key in ("label", "prediction"))
        return labels @ predictions.T

    def compute_roc_curves(self, table: Table) -> dict[str, np.ndarray]:
        """Return the false and true positive rates of each class that has both positive and negative slides."""
        return {
            name: compute_roc_curve(rank_scores(self._compute_odds(table, name)), is_positive)
            for name in self.classes
            if (is_positive := table["label"] == name).any() and not is_positive.all()
        }

    def _compute_odds(self, table: Table, name: str) -> np.ndarray:
        """Unlike a probability that rounds to 1, the odds still rank confident predictions."""
        others = sum(table[f"probability_{other}"] for other in self.classes if other != name)
        return table[f"probability_{name}"] / (others + 1e-45)

    def _compute_class_scores(self, table: Table) -> dict[str, list]:
        confusion = self.compute_confusion(table)
        correct, actual, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        areas = {name: float(np.trapezoid(tpr, fpr)) for name, (fpr, tpr) in self.compute_roc_curves(table).items()}
        return {
            "slides": actual.tolist(),
            "sensitivity": list(map(safe_divide, correct, actual)),
            "precision": list(map(safe_divide, correct, predicted)),
            "f1": list(map(safe_divide, 2 * correct, actual + predicted)),
            "auc": [areas.get(name, np.nan) for name in self.classes],
        }
