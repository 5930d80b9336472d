"""Assign a patient to each case, and split cases by patient."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from monai_ext.data.datalist.path_tokens import MAX_CATEGORY_COUNT
from monai_ext.data.datalist.patient_columns import check_grouping_columns
from monai_ext.data.datalist.patient_dicom import read_dicom_patients
from monai_ext.data.datalist.patient_paths import AmbiguousPatientError, find_explicit_ids, infer_patients, merge_groups
from monai_ext.utils.errors import InputError

__all__ = ["group_cases", "split_cases"]

logger = logging.getLogger(__name__)


def assign_patients(cases: list[dict], pattern: str | None, source: object = "the data list") -> None:
    """Set each case's ``patient`` from `pattern`, the data list `source`, DICOM headers or paths, in that order.

    Spellings of one ``lab`` or ``patient`` are merged. Raises `InputError` with a question if the patient is ambiguous.
    """
    lab_spellings: dict[str, str] = {}
    for case in (case for case in cases if "lab" in case):
        case["lab"] = lab_spellings.setdefault(case["lab"].casefold(), case["lab"])
    rows = [case.pop("other_columns", None) for case in cases]
    if pattern is not None:
        patients, rule = guess_patients([case["image"] for case in cases], pattern)
    elif "patient" not in cases[0]:
        patients, rule = _infer_from_files(cases)
    else:
        patients, rule = _merge_spellings([case["patient"] for case in cases]), ""
        if rows[0] is not None:  # a column such as "Case ID" may count examinations
            patients = _merge_examinations(cases, patients)
    check_grouping_columns(source, [row or {} for row in rows], patients, is_strict=pattern is None)
    for case, patient in zip(cases, patients, strict=True):
        case["patient"] = patient
    if rule:
        advice = "" if pattern else " If that is wrong, add a 'patient' column or set patient_pattern."
        logger.info("Inferred %d patients, such as %s, from %s.%s", len(set(patients)), patients[0], rule, advice)


def guess_patients(
    images: Sequence[Path], pattern: str | None = None, classes: Sequence[object] = (), splits: Sequence[str] = ()
) -> tuple[list[str], str]:
    """Return a patient ID for each of `images`, and a description of the rule that produced them.

    A directory that equals the image's entry in `classes`, such as ``0`` or ``1``, is not a patient ID. It is an error
    if the paths are ambiguous, or suggest one patient for images with different entries in `splits`.
    """
    if pattern is not None:
        return [_match_patient(image, pattern) for image in images], f"the pattern {pattern!r}"
    return infer_patients(images, classes or [None] * len(images), splits)


def _merge_spellings(patients: Sequence[str]) -> list[str]:
    """Give one spelling to "p01" and "P-01", and to "007" and a spreadsheet's "7" or "7.0"."""
    spellings: dict[tuple[str, ...], str] = {}
    keys = (re.findall(r"\d+|[^\W\d_]+", re.sub(r"[.,]0+$", "", patient.casefold())) for patient in patients)
    return [
        spellings.setdefault(tuple(run.lstrip("0") for run in runs) or (patient,), patient)
        for runs, patient in zip(keys, patients, strict=True)
    ]


def _merge_examinations(cases: Sequence[dict], case_ids: list[str]) -> list[str]:
    images = [case["image"] for case in cases]
    if len(set(case_ids)) == len(cases):
        roots = merge_groups(_infer_from_files(cases)[0])
    else:
        explicit_ids = find_explicit_ids(images)
        roots = merge_groups(case_ids, explicit_ids, read_dicom_patients(cases)[0])
    return _name_merged_groups(roots, case_ids)


def _infer_from_files(cases: Sequence[dict]) -> tuple[list[str], str]:
    images = [case["image"] for case in cases]
    patient_ids, studies = read_dicom_patients(cases)
    if not all(patient_ids):
        patients, rule = _infer_from_paths(cases)
        names = [patient_id or patient for patient_id, patient in zip(patient_ids, patients, strict=True)]
        unidentified = {patient for patient_id, patient in zip(patient_ids, patients, strict=True) if not patient_id}
        path_groups = [patient if patient in unidentified else None for patient in patients]
        return _name_merged_groups(merge_groups(path_groups, patient_ids, studies), names), rule
    # An anonymizer may give each study of a patient a new ID, which the patient's directory still groups.
    path_keys: Sequence[str | None] = find_explicit_ids(images)
    with suppress(AmbiguousPatientError):
        patients, rule = guess_patients(images)
        is_coarser = len(set(zip(patient_ids, patients, strict=True))) == len(set(patient_ids))
        if is_coarser and len(set(patients)) > MAX_CATEGORY_COUNT:
            path_keys = patients
    if len(set(merge_groups(patient_ids, path_keys))) == 1:  # exports that each start at PAT00001
        path_keys = [None] * len(cases)
    names = [str(patient_id) for patient_id in patient_ids]
    return _name_merged_groups(merge_groups(patient_ids, path_keys), names), "the DICOM headers"


def _infer_from_paths(cases: Sequence[dict]) -> tuple[list[str], str]:
    indices_by_lab = defaultdict(list)  # "tile_1" may occur in every lab
    for index, case in enumerate(cases):
        indices_by_lab[case.get("lab")].append(index)
    patients, rule = [""] * len(cases), ""
    for lab, indices in indices_by_lab.items():
        images, classes = ([cases[index].get(key) for index in indices] for key in ("image", "label"))
        splits = [cases[index].get("split", "train") for index in indices]
        guessed, rule = guess_patients(images, None, classes, splits)  # type: ignore[arg-type]
        for index, patient in zip(indices, guessed, strict=True):
            patients[index] = f"{lab}/{patient}" if lab else patient
    if len(indices_by_lab) == 1:
        return patients, rule
    # One slide may be scanned in several labs.
    explicit_ids = find_explicit_ids([case["image"] for case in cases])
    unique_ids = [None if not value or value.isdecimal() else value for value in explicit_ids]
    return _name_merged_groups(merge_groups(patients, unique_ids), patients), rule


def _name_merged_groups(roots: Sequence[int], names: Sequence[str]) -> list[str]:
    """Give each group of `merge_groups` the smallest of its `names`, which does not depend on their order."""
    group_names: dict[int, str] = {}
    for root, name in zip(roots, names, strict=True):
        group_names[root] = min(name, group_names.get(root, name))
    return [group_names[root] for root in roots]


def _match_patient(image: Path, pattern: str) -> str:
    try:
        match = re.search(pattern, image.name) or re.search(pattern, image.as_posix())
    except re.error as error:
        raise InputError(f"patient_pattern {pattern!r} is not a valid regular expression ({error})") from error
    if not match:
        raise InputError(f"{image}: does not match patient_pattern {pattern!r}")
    return match[1 if match.groups() else 0]


def group_cases(cases: Sequence[dict], by: str = "patient") -> list[str]:
    """Return each case's group. Labs that share a patient form one group, so that no split divides the patient."""
    if by not in ("patient", "lab"):
        raise InputError(f"group_by must be 'patient' or 'lab', got {by!r}")
    if missing := [case["image"] for case in cases if by not in case]:
        raise InputError(f"{missing[0]}: has no {by}; splitting by {by} needs a list with a '{by}' column")
    group_names = {case[by]: case[by] for case in cases}
    first_group: dict[str, str] = {}
    for case in cases:
        kept_group, merged_group = group_names[first_group.setdefault(case["patient"], case[by])], group_names[case[by]]
        if kept_group != merged_group:
            group_names = {name: kept_group if group == merged_group else group for name, group in group_names.items()}
    return [group_names[case[by]] for case in cases]


def split_cases(
    cases: Sequence[dict], fold: str | None = None, seed: int = 0, by: str = "patient"
) -> dict[str, list[dict]]:
    """Split `cases` into ``train`` and ``val`` without dividing a patient. Cases marked ``test`` are omitted.

    The result depends on the patient IDs and `seed`, not on the order of `cases`. If the labels are class names, the
    folds are stratified by class.

    Args:
        cases: the result of `read_cases`.
        fold: ``"K/N"`` validates on fold K of N, counted from 1. By default, the cases marked ``val`` are the
            validation set, or else fold 1 of 5.
        seed: the seed of the assignment to folds.
        by: the unit that is kept in one fold: ``patient`` or ``lab``.
    """
    cases = [case for case in cases if case.get("split") != "test"]
    if not cases:
        return {"train": [], "val": []}
    if fold is None and any(case.get("split") == "val" for case in cases):
        held_out = [case.get("split") == "val" for case in cases]
        if all(held_out):
            raise InputError("the list marks no case for training: every split is 'val' or 'test'")
    else:
        groups = group_cases(cases, by)
        fold_number, fold_count = parse_fold(fold) if fold is not None else (1, max(2, min(5, len(set(groups)))))
        if len(set(groups)) < fold_count:
            raise InputError(
                f"{fold_count} folds require at least {fold_count} {by}s, but the data has {len(set(groups))}"
            )
        class_counts: dict[str, Counter] = {group: Counter() for group in groups}
        for group, case in zip(groups, cases, strict=True):
            class_counts[group][case["label"] if isinstance(case.get("label"), str) else ""] += 1
        order = sorted(
            class_counts,
            key=lambda group: (
                max(sorted(class_counts[group]), key=class_counts[group].__getitem__),
                hashlib.sha256(f"{seed}:{group}".encode()).digest(),
            ),
        )
        validation_groups = set(order[fold_number - 1 :: fold_count])
        held_out = [group in validation_groups for group in groups]
    split = {
        name: [case for case, is_held_out in zip(cases, held_out, strict=True) if is_held_out == (name == "val")]
        for name in ("train", "val")
    }
    sizes = [size for part in split.values() for size in (len(part), len({case["patient"] for case in part}))]
    logger.info("Training on %d cases of %d patients, validating on %d cases of %d patients.", *sizes)
    return split


def parse_fold(fold: str) -> tuple[int, int]:
    """Return K and N of the string ``"K/N"``."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", str(fold))
    if not match or not 1 <= int(match[1]) <= int(match[2]) or int(match[2]) < 2:
        raise InputError(f"fold must be K/N with K from 1 to N and N at least 2, such as 1/5; got {fold!r}")
    return int(match[1]), int(match[2])
