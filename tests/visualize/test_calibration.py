import numpy as np
import pytest

from monai_ext.visualize import MetastasisFigures, plot_calibration


def test_curve_shows_weighted_frequencies_and_expected_error():
    probabilities, is_positive = np.array([0.2, 0.2, 1.0, 0.95, np.nan]), np.array([1, 0, 1, 0, 1], bool)
    axes = plot_calibration({"$a": (probabilities, is_positive, np.array([1.0, 3, 2, 2, 9]))}).axes[0]
    assert axes.lines[1].get_xydata().tolist() == [pytest.approx([0.2, 0.25]), pytest.approx([0.975, 0.5])]
    assert axes.get_legend().get_texts()[0].get_text() in ("$a: error 0.262", "$a: error 0.263")


def test_patch_report_plots_tumor_frequency():
    table = {"label": np.array([0.0, 0, 0, 1]), "probability_tumor": np.full(4, 0.5)}
    axes = MetastasisFigures()(table, None)["Calibration of the patches"].axes[0]
    assert axes.lines[1].get_xydata().tolist() == [[0.5, 0.25]]
