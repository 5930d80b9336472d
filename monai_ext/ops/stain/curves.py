"""Monotonic curves that map the statistics of a source to those of a target."""

import numpy as np

MAX_SLOPE = 4.0  # a steeper curve would amplify noise into texture, and one flatter than its reciprocal would erase it
MIN_KNOT_SPACING = 1e-4


def encode_curve(knots: np.ndarray, values: np.ndarray, anchor_index: int) -> np.ndarray:
    """Return the curve through `values` at the sorted `knots`, in the form of `class_formulas.evaluate_curve`.

    Slopes are limited to `MAX_SLOPE` and its reciprocal, so only the knot `anchor_index` is certain to map exactly.
    The slope outside the knots is 1.
    """
    spacings = np.diff(knots)
    slopes = ((np.diff(values) + MIN_KNOT_SPACING) / (spacings + MIN_KNOT_SPACING)).clip(1 / MAX_SLOPE, MAX_SLOPE)
    first_value = values[anchor_index] - slopes[:anchor_index] @ spacings[:anchor_index]
    increments = np.diff(np.concatenate([[1], slopes, [1]]))
    return np.concatenate([[first_value - knots[0], 1], np.column_stack([knots, increments]).ravel()])


def evaluate_smoothing_spline(x: np.ndarray, y: np.ndarray, smoothing: float, points: np.ndarray) -> np.ndarray:
    """Evaluate at `points` the cubic spline f that minimizes ``sum((y - f(x))^2) + smoothing * integral(f''^2)``.

    Unlike SciPy's `make_smoothing_spline`, it accepts unsorted and repeated `x`, which a uniform tile has.
    """

    def evaluate_basis(positions: np.ndarray) -> np.ndarray:
        return np.column_stack([np.abs(positions[:, None] - x) ** 3 / 12, np.ones_like(positions), positions])

    count = len(x)
    system = np.zeros((count + 2, count + 2))
    system[:count] = evaluate_basis(x) + smoothing * np.eye(count, count + 2)
    system[count:, :count] = system[:count, count:].T  # the spline is linear outside the range of `x`
    return evaluate_basis(points) @ np.linalg.solve(system, np.concatenate([y, [0, 0]]))
