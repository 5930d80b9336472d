import numpy as np
import pytest
from scipy.interpolate import make_smoothing_spline

from monai_ext.ops.stain.class_formulas import evaluate_curve
from monai_ext.ops.stain.curves import encode_curve, evaluate_smoothing_spline

KNOTS = np.array([-1, 0, 0.5, 2, 3])


def test_curve_interpolates_linearly_and_has_unit_slope_outside():
    values, points = np.array([-2, 0.5, 1, 2, 4]), np.linspace(-3, 5, 33)
    expected = np.interp(points, [-3, *KNOTS, 5], [-4, *values, 6])
    np.testing.assert_allclose(evaluate_curve(points, encode_curve(KNOTS, values, 2)), expected, atol=1e-3)


def test_slopes_are_limited_and_anchor_is_exact():
    actual = evaluate_curve(KNOTS, encode_curve(KNOTS, np.array([9, 0, 1, 50, 50]), 2))
    np.testing.assert_allclose(actual, [-0.25, 0, 1, 7, 7.25], atol=1e-3)


@pytest.mark.parametrize("smoothing", [1e-3, 1.0])
def test_smoothing_spline_matches_scipy_with_repeated_points_as_weights(smoothing):
    values, counts, points = np.array([0, 2, 1, 3, 7]), np.array([1, 3, 1, 2, 1]), np.linspace(-1, 3, 20)
    actual = evaluate_smoothing_spline(KNOTS.repeat(counts)[::-1], values.repeat(counts)[::-1], smoothing, points)
    np.testing.assert_allclose(actual, make_smoothing_spline(KNOTS, values, counts, smoothing)(points), atol=1e-6)
