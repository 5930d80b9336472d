"""Distinguish FDI from Universal numbers by the crowns' widths. The labels of a partial scan may be valid in both."""

from dataclasses import replace

import numpy as np

from monai_ext.data.readers.teeth.labels import JawLabels, warn_once
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.views.tooth_measurements import measure_jaw
from monai_ext.ops.teeth.arch import FDI, JAWS, UNIVERSAL_TO_FDI, is_upper
from monai_ext.ops.teeth.notation import convert_to_universal
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

# Widths from `measure_jaw` in mm, by jaw and from the central incisor to the third molar: medians of 40 real jaws.
TYPICAL_WIDTHS = np.array([[5.6, 6.3, 7.2, 7.5, 7.6, 11.5, 10.9, 8.8], [9.0, 7.3, 8.0, 7.6, 7.2, 11.1, 10.2, 9.0]])
WIDTH_STD = 0.7  # mm
# In nats. For correct labels on 300 segments of real jaws, the log ratio is typically -10, and at most 3.
MIN_CONFIRMING_LOG_RATIO, MIN_REJECTING_LOG_RATIO = 3.0, 5.0
MAX_CUT_COST = 2.0  # nats, for a crown that is too narrow and may be cut
SYSTEM_NAMES = {"fdi": "FDI", "universal": "Universal"}


def check_numbering(source: StrPath, mesh: Mesh, labels: JawLabels, scale: float = 1.0) -> JawLabels:
    """Raise `InputError` if the crowns fit the other of the two systems better than the one `labels` were read in.

    Returns `labels`, whose ``is_numbering_assumed`` remains set only if the widths do not decide.
    """
    if (log_ratio := compare_numberings(mesh, labels, scale)) < -MIN_CONFIRMING_LOG_RATIO:
        return replace(labels, is_numbering_assumed=False)
    if log_ratio > MIN_REJECTING_LOG_RATIO:
        used, other = ("fdi", "universal") if labels.numbering == "fdi" else ("universal", "fdi")
        numbers = _reinterpret_numbers(labels)
        raise InputError(
            f"the crowns' widths fit the labels in {source} as {SYSTEM_NAMES[other]} numbers (FDI teeth "
            f"{list(numbers.values())}), not as {SYSTEM_NAMES[used]} numbers (FDI teeth {list(numbers)}); "
            f"set numbering={other}, or a mapping to FDI numbers, which is not checked"
        )
    if labels.is_numbering_assumed:
        warn_once(f"{source}: the labels may be FDI or Universal numbers; assuming FDI, since numbering is not set.")
    return labels


def compare_numberings(mesh: Mesh, labels: JawLabels, scale: float = 1.0) -> float:
    """Return the log likelihood ratio of the other system to that of `labels`; -inf if the other is not valid."""
    if not (numbers := _reinterpret_numbers(labels)):
        return -np.inf
    teeth = measure_jaw(mesh, labels, scale).teeth
    costs = [
        [_compute_width_cost(tooth, number) for number in (tooth["fdi"], numbers[tooth["fdi"]])] for tooth in teeth
    ]
    return float(sum(used_cost - other_cost for used_cost, other_cost in costs))


def _reinterpret_numbers(labels: JawLabels) -> dict[int, int]:
    """Map each FDI number to the one that its label means in the other system; empty unless they form one jaw."""
    numbers = np.unique(labels.vertices[labels.vertices > 0]).tolist()
    if labels.numbering == "fdi" and max(numbers, default=0) < len(UNIVERSAL_TO_FDI):
        others = UNIVERSAL_TO_FDI[numbers]
    elif labels.numbering == "universal":
        others = np.array(list(map(convert_to_universal, numbers)))
    else:
        return {}
    is_one_jaw = any(np.isin(others, FDI[upper]).all() for upper in range(len(JAWS)))
    return dict(zip(numbers, others.tolist(), strict=True)) if is_one_jaw else {}


def _compute_width_cost(tooth: dict, number: int) -> float:
    """Return the negative log-likelihood, under Student's t with 4 degrees of freedom, that `tooth` has `number`."""
    deviation = (tooth["width_mm"] - TYPICAL_WIDTHS[int(is_upper(np.array(number))), number % 10 - 1]) / WIDTH_STD
    cost = 2.5 * np.log1p(deviation**2 / 4)
    return min(cost, MAX_CUT_COST) if tooth["touches_boundary"] and deviation < 0 else cost
