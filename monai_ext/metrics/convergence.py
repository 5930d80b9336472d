"""Detect from its history that a training ended before it converged."""

import math
import re
from collections.abc import Mapping, Sequence

History = Sequence[Mapping[str, float]]

SCORE_NAMES = {"val_dice": "Dice", "val_f1": "F-measure"}
FINAL_FRACTION = 0.25
MIN_GAIN = 0.01
RISING_SCORE_PATTERN = r"val_.*(dice|f1|auc|accuracy|iou).*"


def list_convergence_notes(history: History) -> list[str]:
    """Return a note if the last quarter of the steps raised the best validation score by more than `MIN_GAIN`."""
    return [
        f"The validation {name} was still rising when training ended, from {scores[0]:.3f} to {scores[1]:.3f}. "
        "A longer training may score higher."
        for key, name in SCORE_NAMES.items()
        if (scores := _find_best_scores(history, key)) and scores[1] > scores[0] + MIN_GAIN
    ]


def has_leveled_off(history: History) -> bool | None:
    """Return whether the last quarter of the steps raised the primary validation score by at most `MIN_GAIN`.

    The result is None if there was no validation before that quarter, or no score for which higher is better.
    """
    keys = (key for row in history for key in row if re.fullmatch(RISING_SCORE_PATTERN, key))
    scores = _find_best_scores(history, next(keys, ""))
    return None if scores is None else scores[1] <= scores[0] + MIN_GAIN


def _find_best_scores(history: History, key: str) -> tuple[float, float] | None:
    """Return the best value of `key` before the last quarter of the steps, and the best overall."""
    points = [(row["step"], row[key]) for row in history if row.get(key) is not None and not math.isnan(row[key])]
    previous = [score for step, score in points if step <= (1 - FINAL_FRACTION) * history[-1]["step"]]
    return (max(previous), max(score for _, score in points)) if previous else None
