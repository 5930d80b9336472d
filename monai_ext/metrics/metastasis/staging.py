"""Slide classes, pN stages, their kappa, and Camelyon17's CSV."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from monai_ext.data import InputError, read_table, write_csv
from monai_ext.utils.files import StrPath

__all__ = ["pn_stage", "read_camelyon17", "slide_class", "stage_kappa", "write_camelyon17"]

SLIDE_CLASSES = ("negative", "itc", "micro", "macro")
STAGES = ("pN0", "pN0(i+)", "pN1mi", "pN1", "pN2", "pN3")
MICRO_MM, MACRO_MM = 0.2, 2.0


def slide_class(diameter_mm: float) -> str:
    """Return the class of a slide whose largest lesion has `diameter_mm`; 0 means no lesion.

    >>> [slide_class(mm) for mm in (0, 0.2, 0.21, 2.1)]
    ['negative', 'itc', 'micro', 'macro']
    """
    return SLIDE_CLASSES[sum(diameter_mm > limit for limit in (0, MICRO_MM, MACRO_MM))]


def count_positive_nodes(classes: Iterable[str]) -> int:
    """Count the nodes with a micro- or macrometastasis. Isolated tumor cells do not count."""
    return sum(name in ("micro", "macro") for name in classes)


def pn_stage(classes: Sequence[str]) -> str:
    """Return a patient's pN stage from the nodes' `classes`. Camelyon17 has no pN3 (10 or more positive nodes).

    >>> pn_stage(["negative", "itc", "micro", "macro"])
    'pN1'
    """
    if unknown := set(classes) - set(SLIDE_CLASSES):
        raise InputError(f"a slide's class must be one of {', '.join(SLIDE_CLASSES)}, got {min(unknown)!r}")
    if "macro" in classes:
        count = count_positive_nodes(classes)
        return "pN1" if count <= 3 else "pN2" if count <= 9 else "pN3"
    return "pN1mi" if "micro" in classes else "pN0(i+)" if "itc" in classes else "pN0"


def stage_kappa(truth: Sequence[str], predicted: Sequence[str]) -> float:
    """Return Cohen's kappa with quadratic weights over all six stages, or NaN if only one stage occurs."""
    if len(truth) != len(predicted):
        raise InputError(f"kappa requires one prediction per patient: expected {len(truth)}, got {len(predicted)}")
    true, estimated = (np.array([STAGES.index(stage) for stage in stages]) for stages in (truth, predicted))
    if len({*truth, *predicted}) < 2:
        return float("nan")
    expected_error = true.var() + estimated.var() + (true.mean() - estimated.mean()) ** 2
    return float(1 - np.mean((true - estimated) ** 2) / expected_error)


def write_camelyon17(path: StrPath, patients: Mapping[str, Mapping[str, str]]) -> None:
    """Write Camelyon17's submission file. `patients` maps each patient to the classes by slide file name."""
    rows = []
    for patient, slides in patients.items():
        rows.append({"patient": f"{patient}.zip", "stage": pn_stage(list(slides.values()))})
        rows += [{"patient": name, "stage": node_class} for name, node_class in slides.items()]
    write_csv(path, rows, ("patient", "stage"))


def read_camelyon17(path: StrPath) -> tuple[dict[str, str], dict[str, str]]:
    """Read a reference or submission file. Return the stages by patient and the classes by slide file name."""
    canonical_names = {name.casefold(): name for name in (*STAGES, *SLIDE_CLASSES)}
    stages: dict[str, str] = {}
    classes: dict[str, str] = {}
    for line, row in read_table(path, {"patient": (), "stage": ()}, "stage").items():
        value = canonical_names.get("".join(row["stage"].split()).casefold())
        if value is None or not row.get("patient"):
            raise InputError(
                f"{path}, line {line}: invalid row with patient {row.get('patient', '')!r} and stage {row['stage']!r}; "
                f"expected a patient or slide, and one of {', '.join(canonical_names.values())}"
            )
        name = re.sub(r"(?i)\.zip$", "", row["patient"])
        if (stages if value in STAGES else classes).setdefault(name, value) != value:
            raise InputError(f"{path}, line {line}: conflicting stages for {row['patient']}")
    if not (stages or classes):
        raise InputError(f"{path}: table has no rows")
    return stages, classes
