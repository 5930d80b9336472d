"""Balanced accuracy, F1 and AUC over the pixels of many cases."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from monai_ext.data import LazySpectra
from monai_ext.metrics.roc import compute_roc_curve, rank_scores
from monai_ext.metrics.scoring import Scoring, Table, compute_defined_mean, safe_divide

__all__ = ["SpectraScoring"]

MAX_STORED_SCORES = 100


class SpectraScoring(Scoring):
    """Scores pooled over the labeled spectra of all cases.

    A case's row contains its confusion counts. For the AUC, it also stores the log-odds of up to 100 spectra per class,
    or 100 quantiles if there are more.

    Args:
        classes: the class names.
        markers: the rows of the report's marker table.
    """

    descriptions = {  # noqa: RUF012
        "balanced_accuracy": "The fraction of a class's spectra predicted correctly, averaged over the classes",
        "f1": "F1 of each class against the others, averaged over the classes",
        "auc": "Area under the ROC curve of each class against the others, averaged over the classes",
        "accuracy": "The fraction of all spectra that are predicted correctly",
        "rejected_fraction": "The fraction of the spectra that get no class, which the other scores exclude",
    }
    leading_scores = 3

    def __init__(self, classes: Sequence[str], markers: Sequence[Mapping[str, Any]] = ()) -> None:
        self.classes, self.markers = list(classes), markers
        self._confusion_columns = [[f"{true} -> {predicted}" for predicted in classes] for true in classes]

    def case(self, item: Mapping[str, Any]) -> dict[str, Any]:
        probabilities, labels = item["pred"].double().cpu().numpy(), np.asarray(item["label"])
        is_classified, spectra = ~np.isnan(probabilities).any(1), item.get("image")
        is_empty = spectra.is_empty if isinstance(spectra, LazySpectra) else ~is_classified
        row: dict[str, Any] = {
            "without_signal": int((is_empty & (labels >= 0)).sum()),
            "rejected": int((~is_classified & ~is_empty & (labels >= 0)).sum()),
        }
        if isinstance(spectra, LazySpectra) and spectra.reference.calibration:
            row["shift_ppm"] = round(float(np.median(spectra.shifts)), 1)
        probabilities, labels = probabilities[is_classified & (labels >= 0)], labels[is_classified & (labels >= 0)]
        predicted, class_count = probabilities.argmax(1), len(self.classes)
        confusion = np.bincount(labels * class_count + predicted, minlength=class_count**2)
        row |= dict(zip((cell for cells in self._confusion_columns for cell in cells), confusion.tolist(), strict=True))
        groups = []
        for class_index in range(class_count == 2, class_count):  # with two classes, both give the same AUC
            positive, negative = probabilities[:, class_index], np.delete(probabilities, class_index, 1).sum(1)
            log_odds = np.log(positive + 1e-45) - np.log(negative + 1e-45)
            for is_positive in (0, 1):
                if len(scores := np.sort(log_odds[(labels == class_index) == is_positive])):
                    stored_count = min(len(scores), MAX_STORED_SCORES)
                    texts = (
                        f"{score:.6g}"
                        for score in scores[((np.arange(stored_count) + 0.5) * len(scores) / stored_count).astype(int)]
                    )
                    groups.append(f"{class_index} {is_positive} {len(scores)} {' '.join(texts)}")
        accuracy = safe_divide((predicted == labels).sum(), len(labels))
        return {"spectra": len(labels), "accuracy": accuracy, **row, "_log_odds": ";".join(groups) or ";"}

    def summary(self, table: Table) -> dict[str, float]:
        confusion, per_class = self.confusion(table), self._compute_class_scores(table)
        has_several_classes = (
            np.count_nonzero(per_class["spectra"]) > 1
        )  # otherwise a constant prediction would score 1
        return {
            "balanced_accuracy": compute_defined_mean(per_class["sensitivity"]) if has_several_classes else np.nan,
            "f1": compute_defined_mean(per_class["f1"]) if has_several_classes else np.nan,
            "auc": compute_defined_mean(per_class["auc"]),
            "accuracy": safe_divide(confusion.trace(), confusion.sum()),
            "rejected_fraction": safe_divide(table["rejected"].sum(), table["rejected"].sum() + confusion.sum()),
        }

    def tables(self, table: Table) -> dict[str, Sequence[Mapping[str, Any]]]:
        per_class = self._compute_class_scores(table)
        rows = [
            {"class": name, **{key: values[index] for key, values in per_class.items()}}
            for index, name in enumerate(self.classes)
        ]
        return {"Classes": rows, **({"Markers": self.markers} if self.markers else {})}

    def confusion(self, table: Table) -> np.ndarray:
        """Return the confusion matrix, indexed by true class and predicted class."""
        return np.array([[table[cell].sum() for cell in cells] for cells in self._confusion_columns])

    def roc_curves(self, table: Table) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the false and true positive rates of each class that has both positive and negative spectra.

        With two classes, only the second has a curve.
        """
        return {
            name: tuple(compute_roc_curve(rank_scores(scores), is_positive, weights))
            for name, (scores, is_positive, weights) in self.collect_log_odds(table).items()
            if is_positive.any() and not is_positive.all()
        }

    def collect_log_odds(self, table: Table) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return, by class, the stored log-odds, whether each is of that class, and how many spectra it represents."""
        points, samples = np.concatenate([_parse_log_odds(text) for text in table["_log_odds"].tolist()]), {}
        for class_index in range(len(self.classes) == 2, len(self.classes)):
            _, is_positive, weights, scores = points[points[:, 0] == class_index].T
            samples[self.classes[class_index]] = scores, is_positive == 1, weights
        return samples

    def _compute_class_scores(self, table: Table) -> dict[str, list]:
        confusion = self.confusion(table)
        correct, actual, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        areas = {name: float(np.trapezoid(tpr, fpr)) for name, (fpr, tpr) in self.roc_curves(table).items()}
        curve_names = self.classes[1:] * 2 if len(self.classes) == 2 else self.classes
        return {
            "spectra": actual.astype(int).tolist(),
            "sensitivity": list(map(safe_divide, correct, actual)),
            "precision": list(map(safe_divide, correct, predicted)),
            "f1": list(map(safe_divide, 2 * correct, actual + predicted)),
            "auc": [areas.get(name, np.nan) for name in curve_names],
        }


@lru_cache(maxsize=2**16)
def _parse_log_odds(text: str) -> np.ndarray:
    """Parse a ``_log_odds`` cell into rows of class index, is-positive flag, weight and log-odds."""
    rows = [np.empty((0, 4))]
    for class_index, is_positive, count, *scores in (
        list(map(float, group.split())) for group in text.split(";") if group
    ):
        rows.append(np.array([[class_index, is_positive, count / len(scores), score] for score in scores]))
    return np.concatenate(rows)
