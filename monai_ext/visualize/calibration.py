"""The reliability diagram of a classifier."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

__all__ = ["plot_calibration"]

BIN_COUNT = 10


class CalibrationCurve(NamedTuple):
    """For each non-empty probability bin: the mean probability, the fraction of positives, and the total weight."""

    predicted: np.ndarray
    observed: np.ndarray
    weights: np.ndarray

    @property
    def expected_error(self) -> float:
        """The expected calibration error: the weighted mean of the bins' absolute errors."""
        return float(np.average(np.abs(self.predicted - self.observed), weights=self.weights))


def compute_calibration_curve(
    probabilities: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None
) -> CalibrationCurve:
    """Bin `probabilities` in `BIN_COUNT` equal intervals. NaN is ignored."""
    is_valid = ~np.isnan(probabilities)
    weights = (np.ones(len(probabilities)) if weights is None else weights)[is_valid]
    bins = np.minimum(probabilities[is_valid] * BIN_COUNT, BIN_COUNT - 1).astype(int)
    totals, predicted, observed = (
        np.bincount(bins, weights * values, BIN_COUNT) for values in (1, probabilities[is_valid], is_positive[is_valid])
    )
    is_used = totals > 0
    return CalibrationCurve(predicted[is_used] / totals[is_used], observed[is_used] / totals[is_used], totals[is_used])


def plot_calibration(predictions: Mapping[str, tuple[np.ndarray, ...]]) -> Figure:
    """Plot the observed frequency of each class against its predicted probability, and the size of each bin.

    Args:
        predictions: by class name, the probabilities, whether each sample has that class, and optionally weights.
    """
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    reliability, histogram = figure.subplots(1, 2)
    reliability.plot([0, 1], [0, 1], ":", color="0.6")
    lines, labels = [], []
    for name, arrays in predictions.items():
        if len((curve := compute_calibration_curve(*arrays)).weights):
            lines += reliability.plot(curve.predicted, curve.observed, marker="o", clip_on=False)
            labels.append(f"{name}: error {curve.expected_error:.3f}")
            histogram.plot(curve.predicted, curve.weights, marker="o", color=lines[-1].get_color())
    for text in reliability.legend(lines, labels, frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)
    reliability.set(title="Reliability; the diagonal is calibrated", ylabel="observed frequency", ylim=(0, 1))
    histogram.set(title="Samples per bin", yscale="log")
    for axes in (reliability, histogram):
        axes.set(xlabel="predicted probability", xlim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
    return figure
