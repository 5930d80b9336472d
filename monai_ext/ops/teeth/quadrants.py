"""Determine the jaw and the side of a partial scan.

In the arch frame, the upper right quadrant has the same position as the lower left one, so a pose and a jaw together
determine the side.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from monai_ext.ops.teeth.arch import JAWS
from monai_ext.utils.errors import InputError

SIDES = ("left", "right")
MIN_ONE_SIDED_OFFSET = 8.0  # mm from the midline to the mean of the crowns; a half arch has about 17
EVIDENCE_TEMPERATURE = 0.1  # fraction of the best evidence by which a hypothesis must trail to lose one nat
MIN_UNAMBIGUOUS_PROBABILITY = 0.9
SETTING_ODDS = 20.0  # prior odds that a given jaw or side is correct


def check_side(side: str | None) -> str | None:
    """Validate `side` and return it in lower case, or None if it is None."""
    if side is not None and str(side).lower() not in SIDES:
        raise InputError(f"side must be left, right or null, got {side!r}")
    return side and side.lower()


def get_side(mean_x: float, upper: int) -> str | None:
    """Return the patient's side for a scan centered on `mean_x` in the arch frame, or None if it spans both."""
    return None if abs(mean_x) < MIN_ONE_SIDED_OFFSET else SIDES[bool(mean_x < 0) == bool(upper)]


def move_to_opposite_side(points: Tensor) -> Tensor:
    """Return the 4x4 rigid transform that mirrors the center and the long axis of `points` across the midline.

    It keeps the mesial end of a row of teeth mesial, and exchanges their buccal and lingual sides.
    """
    center = points[:, :2].mean(0)
    x, y = torch.linalg.eigh(points[:, :2].T.cov()).eigenvectors[:, -1]
    cos, sin = y * y - x * x, 2 * x * y
    transform = torch.eye(4).to(points)
    transform[:2, :2] = torch.stack([cos, -sin, sin, cos]).view(2, 2)
    transform[:2, 3] = center * center.new_tensor([-1, 1]) - transform[:2, :2] @ center
    return transform


@dataclass(frozen=True)
class QuadrantConfidence:
    """The probabilities that the predicted ``jaw``, the predicted ``side``, and ``both`` are correct.

    ``settings`` is the probability that the given jaw and side are correct, which limits the other three.
    """

    jaw: float = 1.0
    side: float = 1.0
    both: float = 1.0
    settings: float = 1.0

    def limit(self, jaw_probability: float, is_one_sided: bool, is_given: bool = False) -> Self:
        """Return the confidence given another estimate of the jaw. A wrong jaw swaps the side if `is_one_sided`.

        If `is_given`, the jaw follows from the settings, and `jaw_probability` is what the shape alone supports.
        """
        settings = self.settings
        if is_given:
            odds = SETTING_ODDS * jaw_probability
            jaw_probability = odds / (odds + 1 - jaw_probability)
            settings = min(settings, jaw_probability)
        side = min(self.side, jaw_probability) if is_one_sided else self.side
        return type(self)(min(self.jaw, jaw_probability), side, min(self.both, jaw_probability), settings)

    @property
    def contradicts_settings(self) -> bool:
        """Whether the shape fits another jaw or side so much better that the given one is in doubt."""
        return self.settings < MIN_UNAMBIGUOUS_PROBABILITY

    @property
    def ambiguous(self) -> tuple[str, ...]:
        """Those of ``jaw`` and ``side`` whose probability is below `MIN_UNAMBIGUOUS_PROBABILITY`."""
        return tuple(name for name in ("jaw", "side") if getattr(self, name) < MIN_UNAMBIGUOUS_PROBABILITY)


def select_quadrant(
    evidence: np.ndarray, mean_xs: np.ndarray, jaw: str | None = None, side: str | None = None
) -> tuple[int, QuadrantConfidence]:
    """Return the index of the best pose, and the confidence in its best jaw and the resulting side.

    The confidence is lower if a hypothesis that `jaw` or `side` excludes has more evidence.

    Args:
        evidence: (P, 2), a non-negative score for each pose as a lower and as an upper jaw.
        mean_xs: (P,), the scan's mean x coordinate under each pose.
        jaw: the known jaw, which excludes the other.
        side: the known side, which excludes all poses without it, unless none has it.
    """
    best: dict[tuple[str, str | None], tuple[float, int]] = {}
    for (pose_index, upper), value in np.ndenumerate(evidence):
        quadrant = JAWS[upper], get_side(mean_xs[pose_index], upper)
        if value > best.get(quadrant, (-1, 0))[0]:
            best[quadrant] = float(value), pose_index
    quadrants = [quadrant for quadrant in best if jaw in (None, quadrant[0])]
    quadrants = [quadrant for quadrant in quadrants if side in (None, quadrant[1])] or quadrants
    values = np.array([best[quadrant][0] for quadrant in quadrants])
    weights = np.exp((values / max(values.max(), 1e-9) - 1) / EVIDENCE_TEMPERATURE)
    selected = quadrants[values.argmax()]
    has_jaw, has_side = np.array([[quadrant[axis] == selected[axis] for quadrant in quadrants] for axis in (0, 1)])
    probabilities = (float(weights @ mask / weights.sum()) for mask in (has_jaw, has_side, has_jaw & has_side))
    confidence = QuadrantConfidence(*probabilities)
    if excluded_values := [value for quadrant, (value, _) in best.items() if quadrant not in quadrants]:
        lead = (values.max() - max(excluded_values)) / max(values.max(), *excluded_values, 1e-9)
        confidence = confidence.limit(float(expit(lead / EVIDENCE_TEMPERATURE)), selected[1] is not None, is_given=True)
    return best[selected][1], confidence
