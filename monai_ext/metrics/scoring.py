"""The scoring protocol of a task, and bootstrap confidence intervals over patients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

__all__ = ["Scoring", "bootstrap_intervals", "to_table"]

Table = Mapping[str, np.ndarray]

# With 5 patients, even the range of their scores contains the population's median with a probability of only 94%.
MIN_INTERVAL_PATIENTS = 6
# A score that depends on at most 4 patients, such as that of a rare class, is undefined in more of the resamples.
MAX_UNDEFINED_FRACTION = 0.01


class Scoring(ABC):
    """Scores each case, then aggregates the scores. NaN means "not applicable".

    Attributes:
        descriptions: a description of each score of `summary`, for the report and the model card.
        leading_scores: the number of leading scores for which cross-validation reports quartiles.
    """

    descriptions: Mapping[str, str] = {}
    leading_scores = 1

    @abstractmethod
    def case(self, item: Mapping[str, Any]) -> dict[str, float]:
        """Return the measurements of the postprocessed case `item`."""

    @abstractmethod
    def summary(self, table: Table) -> dict[str, float]:
        """Return the aggregate scores, primary score first. `table` also has ``name``, ``patient`` and any ``lab``."""

    def tables(self, table: Table) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """Return additional tables for the report and ``metrics.json``, as rows by caption."""
        return {}

    def list_notes(self, table: Table) -> list[str]:
        """Return sentences for the report about problems that the scores do not make obvious."""
        return []

    def rank(self, summary: Mapping[str, float]) -> float:
        """Return the model selection score of `summary`; higher is better."""
        return next(iter(summary.values()))


def to_table(rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Convert `rows` to one array per column. A missing number becomes NaN and a missing string becomes empty."""
    table = {}
    for column in dict.fromkeys(column for row in rows for column in row):
        values = [row.get(column) for row in rows]
        is_text = any(isinstance(value, str) for value in values)
        table[column] = np.array([value or "" for value in values]) if is_text else np.array(values, dtype=float)
    return table


def compute_defined_mean(values: np.ndarray | Sequence[float]) -> float:
    """Return the mean of the `values` that are not NaN, or NaN if there are none."""
    numbers = np.asarray(values, dtype=float)
    numbers = numbers[~np.isnan(numbers)]
    return float(numbers.mean()) if numbers.size else float("nan")


def safe_divide(numerators: np.ndarray | float, denominators: np.ndarray | float) -> float:
    """Return the sum of `numerators` over the sum of `denominators`, ignoring NaN, or NaN for a zero denominator."""
    denominator = np.nansum(denominators)
    return float(np.nansum(numerators) / denominator) if denominator else float("nan")


def bootstrap_intervals(
    summary: Callable[[Table], Mapping[str, float]],
    table: Table,
    resamples: int = 1000,
    seed: int = 0,
    allow_zero_width: bool = False,
) -> dict[str, tuple[float, float]]:
    """Return each score's 95% percentile interval. Patients are resampled, since their cases are correlated.

    No score has an interval with fewer than 6 patients. Neither has a score that is defined for only a few of them, or,
    without `allow_zero_width`, one that hardly varies between the resamples, which would claim certainty.
    """
    patients, patient_of_row = np.unique(table["patient"], return_inverse=True)
    if len(patients) < MIN_INTERVAL_PATIENTS:
        return {}
    generator, rows = np.random.default_rng(seed), np.arange(len(patient_of_row))
    resampled_scores = []
    for _ in range(resamples):
        patient_counts = np.bincount(generator.integers(len(patients), size=len(patients)), minlength=len(patients))
        row_indices = np.repeat(rows, patient_counts[patient_of_row])
        resampled_scores.append(summary({column: values[row_indices] for column, values in table.items()}))
    intervals = {}
    for name, values in to_table(resampled_scores).items():
        if np.mean(~np.isfinite(values)) <= MAX_UNDEFINED_FRACTION:
            low, high = np.percentile(values[np.isfinite(values)], [2.5, 97.5])
            if allow_zero_width or not np.isclose(low, high, rtol=1e-9, atol=0):
                intervals[name] = (float(low), float(high))
    return intervals
