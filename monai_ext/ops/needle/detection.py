"""Needle detection in probability maps, shared by `NeedleInferer` and `FitNeedle`."""

from collections.abc import Iterable, Sequence

import numpy as np

from monai_ext.ops.needle.confidence import judge_needle
from monai_ext.ops.needle.fit import fit_needles
from monai_ext.ops.needle.shape import Needle

AffineVolume = tuple[np.ndarray, np.ndarray]  # (X, Y, Z) values, and the affine from their voxels to mm
MIN_SEPARATION_MM = 2.0


def detect_needles(
    probability_maps: Iterable[AffineVolume], image: AffineVolume, count: int, axis: str, check_echo: bool
) -> list[Needle]:
    """Fit up to `count` candidates to each map, score them on `image`, and sort them by descending confidence.

    See `fit_needles` for `axis`, and `judge_needle` for `check_echo`.
    """
    candidates = [
        judge_needle(candidate, *image, check_echo)
        for probabilities, affine in probability_maps
        for candidate in fit_needles(probabilities, affine, count, axis)
    ]
    return sorted(candidates, key=lambda candidate: -candidate.confidence)


def detect_repeatedly(
    probability_map: AffineVolume,
    image: AffineVolume,
    count: int,
    axis: str,
    check_echo: bool,
    min_confidence: float,
    max_needles: int,
) -> list[Needle]:
    """Like `detect_needles`, but while half of the `count` candidates are needles, erase those and fit `count` more.

    A needle is a candidate that reaches `min_confidence`. The search ends at `max_needles` of them.
    """
    (probabilities, affine), previous = probability_map, list[Needle]()
    while True:
        candidates = detect_needles([(probabilities, affine)], image, count, axis, check_echo)
        candidates = sorted(previous + candidates, key=lambda candidate: -candidate.confidence)
        needles = select_separate_needles(candidates, min_confidence)
        if len(needles) >= max_needles or 2 * (len(needles) - len(previous)) < max(count, 1):
            return candidates
        probabilities, previous = probabilities.copy(), needles
        for needle in needles:
            probabilities[*needle.voxels(probabilities.shape, affine, needle.diameter / 2 + 1, beyond=1).T] = 0


def select_separate_needles(candidates: Sequence[Needle], min_confidence: float) -> list[Needle]:
    """Return the ranked `candidates` that reach `min_confidence`, except those along a higher-ranked needle's axis.

    Those are fragments or reverberations of that needle. A needle that merely crosses it is kept.
    """
    needles: list[Needle] = []
    for candidate in candidates:
        points = candidate.at(np.linspace(0, candidate.length, 7))
        if candidate.confidence >= min_confidence and all(
            np.median(needle.locate(points)[1]) > MIN_SEPARATION_MM for needle in needles
        ):
            needles.append(candidate)
    return needles
