"""Read and validate the cases for training and evaluation."""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from monai_ext.data.datalist.dicom_pairs import add_referenced_series, is_dicom_label, pair_dicom_labels
from monai_ext.data.datalist.layouts import NO_IMAGE_REASON, pair_files
from monai_ext.data.datalist.lists import is_directory_description, read_list
from monai_ext.data.datalist.nnunet import add_label_schemas
from monai_ext.data.datalist.patients import assign_patients
from monai_ext.data.datalist.series import select_case_series
from monai_ext.data.datalist.skipped import log_skipped_files
from monai_ext.data.datalist.unlabeled import find_stray_images, mark_pairing_errors
from monai_ext.data.datalist.voc import read_voc_layouts
from monai_ext.data.readers.channel_files import group_channel_files_by_mask
from monai_ext.data.readers.file_types import DICOM_EXTENSION, LIST_EXTENSIONS, SCAN_EXTENSIONS, find_images, is_dicom
from monai_ext.data.readers.masks import list_label_files
from monai_ext.utils.errors import InputError, attempt_cases
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import unique_stems

__all__ = ["map_cases", "read_cases"]

logger = logging.getLogger(__name__)


class MissingLabelsError(InputError):
    """The data has no labels at all, so it is valid only for inference."""


def read_cases(
    source: StrPath | None,
    labels: str | None = "file",
    patient_pattern: str | None = None,
    extensions: Collection[str] = SCAN_EXTENSIONS,
    inspect: Callable[[dict], Any] | None = None,
    collect: Callable[[Path], list[dict]] | None = None,
    divide: Callable[[dict], list[dict]] | None = None,
    series: str | int | None = None,
) -> list[dict]:
    """Read the cases of a CSV, a Decathlon JSON or a directory, and report all errors in one `InputError`.

    A case has ``image`` (a path), ``name`` (unique) and ``patient``, and ``label``, ``lab`` and ``split`` where given.
    A ``label`` that is not a class name is a path, a dictionary of one path per class, or a list of paths whose union
    is the mask. An image with one file per channel has ``channel_paths``. ``label_schema`` holds what the data set
    declares: its ``labels``, ``ignore``, ``regions_class_order`` and ``channel_names``.

    If the task needs labels, test cases and a directory's stray images that have none are skipped with a warning.

    Args:
        source: the data list or directory. None returns no cases, so that a config can be checked without data.
        labels: the label type: ``file``, ``class`` (a name), ``either`` (a file if it has a file extension), or None
            for a task without labels.
        patient_pattern: a regular expression whose first group matches the patient ID in the file's name or path.
        extensions: the extensions of the image files in a directory.
        inspect: opens a case's files and raises `InputError` if they are invalid. Its result is stored as ``facts``.
        collect: replaces `collect_cases` for images whose extension does not distinguish them from lists or labels.
        divide: splits a file's case into several, such as one per patient in the file, before patients are assigned.
        series: selects among DICOM series or the images of a TIFF; see `read_scan`. Other series are skipped.
    """
    if source is None:
        return []
    source = Path(os.path.abspath(str(source)))  # noqa: PTH100 (Path.resolve would rename linked files)
    cases = select_case_series(collect(source) if collect else collect_cases(source, labels, extensions), series)
    if labels:
        if not any("label" in case or "error" in case for case in cases):
            raise MissingLabelsError(
                f"{source}: has no labels. Expected a 'label' column, or directories such as images/ and masks/, "
                "x.png next to x_mask.png, or one directory per class"
            )
        test_cases = [case for case in cases if case.get("split") == "test" and not {"label", "error"} & case.keys()]
        skipped = {case["image"]: "is a test image without a label" for case in test_cases}
        skipped |= find_stray_images(cases) if all("location" not in case for case in cases) else {}
        log_skipped_files(skipped)
        cases = [case for case in cases if "label" in case or case.get("image") not in skipped]
        for case in cases:
            if "label" not in case:
                case.setdefault("error", f"{case.get('location', case.get('image'))}: has no label")
    errors = [case["error"] for case in cases if "error" in case]
    cases = _drop_duplicates([case for case in cases if "error" not in case], errors)
    for case, name in zip(cases, unique_stems([case["image"] for case in cases]), strict=True):
        case["name"] = name
        case.pop("location", None)
    if divide:
        parts, divide_errors = attempt_cases(divide, cases, "Reading labels")
        cases, errors = [case for part in parts for case in part], errors + divide_errors
        if any("patient" in case for case in cases):
            errors += [
                f"{case['image']}: has no patient, while other files have one"
                for case in cases
                if "patient" not in case
            ]
            cases = [case for case in cases if "patient" in case]
    if cases:
        assign_patients(cases, patient_pattern, source)
        errors += _find_split_conflicts(cases)
    if inspect:
        summaries = map_cases(inspect, cases, "Checking", source, errors)
        return [{**case, "facts": summary} for case, summary in zip(cases, summaries, strict=True)]
    if errors:
        raise InputError.from_faults(source, errors)
    return cases


def collect_cases(source: Path, labels: str | None, extensions: Collection[str]) -> list[dict]:
    """Return the cases of the data list or directory `source` without validating them. See `read_cases`."""
    source = source.parent if source.is_file() and is_directory_description(source) else source
    if source.is_dir():
        cases = _collect_directory(source, labels, extensions)
    elif source.suffix.lower() in LIST_EXTENSIONS:
        cases = read_list(source, labels)
        cases = group_channel_files_by_mask(cases) if labels == "file" else cases
    elif source.exists():
        raise MissingLabelsError(f"{source}: is not a data list; expected a directory, a CSV or a Decathlon JSON")
    else:
        raise InputError(f"{source}: no such file or directory")
    if not cases:
        raise InputError(f"{source}: contains no images" + (f" ({' '.join(extensions)})" if source.is_dir() else ""))
    if labels == "file":
        add_label_schemas(cases)
        add_referenced_series(cases)
    return cases


def _collect_directory(directory: Path, labels: str | None, extensions: Collection[str]) -> list[dict]:
    non_scans: dict[Path, str] = {}
    cases, skipped, paths = read_voc_layouts(find_images(directory, extensions, non_scans), labels is not None)
    dicom_labels = set(filter(is_dicom_label, paths)) if DICOM_EXTENSION in extensions else set()
    dicom_cases, superseded = pair_dicom_labels(directory) if dicom_labels and labels == "file" else ([], {})
    used_paths = {path for case in dicom_cases for path in (case["image"], *list_label_files(case["label"]))}
    used_paths.update(superseded)
    other_cases, unpaired = pair_files(directory, [path for path in paths if path not in used_paths], labels)
    for case in other_cases:
        image = case["image"]
        if image in dicom_labels:
            skipped[image] = "is a DICOM label" + " that references no series here" * (labels == "file")
        elif dicom_cases and "label" not in case and (image.is_dir() or is_dicom(image)):
            skipped[image] = "no DICOM-SEG or RTSTRUCT references this series"
        else:
            cases.append(case)
    if labels == "file":
        cases = group_channel_files_by_mask(cases)
        mark_pairing_errors(directory, cases, [path for path, reason in unpaired.items() if reason == NO_IMAGE_REASON])
    log_skipped_files(non_scans | skipped | superseded | unpaired)
    return dicom_cases + cases


def map_cases[Result](
    function: Callable[[dict], Result],
    cases: Sequence[dict],
    title: str,
    source: object = "the data",
    faults: Sequence[str] = (),
) -> list[Result]:
    """Call `function` on each case with a progress bar, then raise its `InputError`s and `faults` as one exception."""
    results, case_errors = attempt_cases(function, cases, title)
    if faults or case_errors:
        raise InputError.from_faults(source, [*faults, *case_errors])
    return results


def _drop_duplicates(cases: list[dict], errors: list[str]) -> list[dict]:
    unique_cases: dict[tuple, dict] = {}
    for case in cases:
        first = unique_cases.setdefault((case["image"].resolve(), case.get("series")), case)
        if first is case:
            continue
        message = f"{case.get('location', case['image'])}: duplicates {first['image']}"
        if differing := [name for name in ("label", "patient", "split") if first.get(name) != case.get(name)]:
            errors.append(f"{message} with a different {differing[0]}")
        else:
            logger.warning("%s; ignoring the duplicate", message)
    return list(unique_cases.values())


def _find_split_conflicts(cases: list[dict]) -> list[str]:
    splits: dict[str, set[str]] = {}
    for case in cases:
        splits.setdefault(case["patient"], set()).add(case.get("split", "train"))
    return [
        f"patient '{patient}' is in both {' and '.join(sorted(names))}; a split must not divide a patient"
        for patient, names in splits.items()
        if len(names) > 1
    ]
