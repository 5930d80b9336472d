"""Decide from the positions of the classes which flips of a volume give valid training examples."""

import itertools
from typing import Any

import numpy as np

Shapes = list[dict[int, dict[str, Any]]]  # for each case, by class

MAX_LATERALITY = 0.4
MAX_SIZE_RATIO = 1.25
MAX_DISPLACEMENT = 0.2  # from the mirrored position, as a fraction of the class's extent
MAX_INTENSITY_DIFFERENCE = 0.25  # as a fraction of the class's interdecile range


def choose_mirror_axes(shapes: Shapes) -> list[int]:
    """Choose the axes along which no class is lateralized relative to the volume or another class, as kidneys are."""
    indices = sorted(set().union(*shapes))
    # The first row of each case is the volume's center.
    offsets = np.array(
        [[[0] * 3, *(case[index]["offset"] if index in case else [np.nan] * 3 for index in indices)] for case in shapes]
    )
    laterality = np.zeros(3)
    for row in range(1, len(indices) + 1):
        sides = np.sign(np.round(offsets[:, :row] - offsets[:, row, None]))
        if np.isnan(sides).all(0).any():
            return []  # two classes that share no case may be each other's mirror image
        laterality = np.maximum(laterality, np.abs(np.nanmean(sides, axis=0)).max(0))
    return np.flatnonzero(laterality < MAX_LATERALITY).tolist()


def find_mirror_pairs(shapes: Shapes) -> list[list[int]]:
    """Find the pairs of classes that a left-right flip exchanges, such as the parotid glands.

    The result is empty unless the flip maps every other class onto itself, which a liver or a spleen prevents.
    """
    indices = sorted(set().union(*shapes))
    pairs = [list(pair) for pair in itertools.combinations(indices, 2) if _is_mirror_pair(shapes, *pair)]
    paired = [index for pair in pairs for index in pair]
    if not pairs or len(set(paired)) < len(paired):
        return []
    for group in [*pairs, *([index] for index in indices if index not in paired)]:
        displacements = [
            (_compute_center(case, group) - _compute_center(case, pairs[0])) / case[group[0]]["extent"][0]
            for case in shapes
            if case.keys() >= {*group, *pairs[0]}
        ]
        if not displacements or abs(np.median(displacements)) > MAX_DISPLACEMENT:
            return []
    return pairs


def _compute_center(case: dict[int, dict[str, Any]], indices: list[int]) -> float:
    return float(np.mean([case[index]["offset"][0] for index in indices]))


def _is_mirror_pair(shapes: Shapes, first: int, second: int) -> bool:
    cases = [case for case in shapes if case.keys() >= {first, second}]
    if not cases:
        return False
    offsets, extents, thicknesses, intensities = (
        np.array([[case[index][name] for case in cases] for index in (first, second)])
        for name in ("offset", "extent", "thickness", "intensities")
    )
    displacements = (offsets[0] - offsets[1]) / extents.mean(0)
    size_ratios = np.median(np.column_stack([extents[0] / extents[1], thicknesses[0] / thicknesses[1]]), axis=0)
    lows, medians, highs = np.moveaxis(intensities, -1, 0)
    return bool(
        max(np.mean(displacements[:, 0] > 0.5), np.mean(displacements[:, 0] < -0.5)) >= 0.9
        and np.abs(np.median(displacements[:, 1:], axis=0)).max() <= MAX_DISPLACEMENT
        and np.abs(np.log(size_ratios)).max() <= np.log(MAX_SIZE_RATIO)
        and abs(np.median(medians[0] - medians[1])) <= MAX_INTENSITY_DIFFERENCE * np.median(highs - lows)
    )
