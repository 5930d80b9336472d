"""Read data as a bundle's training would, and report what it finds without training."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from sys import maxsize
from typing import Any

from monai_ext.bundle.case_summary import CaseSummary, measure_geometry, summarize_labels
from monai_ext.bundle.data_type import BUNDLE_BY_DATA_TYPE, detect_data_type
from monai_ext.bundle.location import find_bundle, read_config
from monai_ext.bundle.running import Settings, list_preset_files, open_workflow, unwrap_input_errors
from monai_ext.data import InputError, split_extension, visible_files
from monai_ext.data.datalist.cases import MissingLabelsError
from monai_ext.data.datalist.patients import assign_patients
from monai_ext.data.datalist.spectra import detect_file_type
from monai_ext.data.identity.file_digests import list_input_files
from monai_ext.data.readers.dicom.series import DicomSeries, list_dicom_series
from monai_ext.data.readers.file_types import LIST_EXTENSIONS, is_dicom
from monai_ext.utils.errors import attempt_cases
from monai_ext.utils.files import StrPath

__all__ = ["DataSummary", "inspect_data"]

SCHEMA_FILES = ("dataset.json", "class_names.txt", "train.txt", "val.txt", "test.txt")


@dataclass
class DataSummary:
    """The result of `inspect_data`.

    Attributes:
        bundle: the bundle that read the data.
        data_type: the detected type, such as ``volumes``, or None if the bundle was given.
        cases: every case. If the labels are missing or invalid, these are the inputs of inference.
        classes: the class names that a training would use, without the background.
        series: the DICOM series.
        skipped: the reason for each file that is not used.
        notes: the other messages that a training would print.
        errors: what would stop a training, apart from data that has no labels at all.
    """

    bundle: str
    data_type: str | None = None
    cases: list[CaseSummary] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    series: list[DicomSeries] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def inspect_data(
    data: StrPath, bundle: StrPath | None = None, preset: str | None = None, settings: Settings = None
) -> DataSummary:
    """Return the cases, split and classes that `train_bundle` would use with these arguments. Nothing is written.

    Without `bundle`, a built-in one is chosen from the file types in `data`.
    """
    data = Path(data).absolute()
    with _capture_log():
        data_type = None if bundle else detect_data_type(data)
    summary = DataSummary(str(bundle or BUNDLE_BY_DATA_TYPE[str(data_type)]), data_type)
    # Outside a running workflow, bundle_root would be the working directory.
    settings = {**(settings or {}), "dataset_dir": data, "bundle_root": find_bundle(summary.bundle)}
    parser = open_workflow(summary.bundle, "train", settings, list_preset_files(summary.bundle, preset)).parser
    with _capture_log() as records:
        cases = _read_training_cases(parser, summary)
        splits, plan = _plan_training(parser, summary) if cases else ({}, {})
        if not cases:
            records[:] = [record for record in records if record.levelno > logging.INFO]
            cases = _read_input_cases(summary.bundle, settings)
        errors = attempt_cases(lambda case: case.update(geometry=measure_geometry(case)), cases, "Measuring")[1]
    summary.errors += [error for error in errors if not any(error in other for other in summary.errors)]
    summary.cases = [
        replace(
            summarize_labels(case, splits.get(case["name"], case.get("split", "")), plan), **case.get("geometry", {})
        )
        for case in cases
    ]
    planned_classes = plan["classes"][1:] if "label_values" in plan else []
    summary.classes = planned_classes or sorted({name for case in summary.cases for name in case.classes})
    dicom_paths = [data] if data.is_dir() else {case["image"] for case in cases}
    summary.series = [
        item for path in sorted(dicom_paths) if path.is_dir() or is_dicom(path) for item in list_dicom_series(path)
    ]
    _explain_unused_files(data, cases, records, summary)
    return summary


@contextmanager
def _capture_log() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("monai_ext"), BufferingHandler(maxsize)
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield handler.buffer
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def _read_training_cases(parser: Any, summary: DataSummary) -> list[dict]:
    try:
        with unwrap_input_errors():
            return parser.get_parsed_content("cases")
    except MissingLabelsError as error:
        summary.notes.append(f"{error}. Listing the inputs of inference instead.")
    except InputError as error:
        summary.errors.append(str(error))
    return []


def _plan_training(parser: Any, summary: DataSummary) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the split of each case by its name, and the bundle's plan, as far as they can be made."""
    splits: dict[str, str] = {}
    try:
        with unwrap_input_errors():
            splits = {case["name"]: name for name, part in parser.get_parsed_content("split").items() for case in part}
    except InputError as error:
        summary.errors.append(str(error))
        parser["split"] = {"train": "@cases", "val": []}  # the classes do not depend on the split
    try:
        with unwrap_input_errors():
            return splits, parser.get_parsed_content("plan") if "plan" in parser.get() else {}
    except InputError as error:
        summary.errors.append(str(error))
    return splits, {}


def _read_input_cases(bundle: str, settings: dict[str, Any]) -> list[dict]:
    known_ids = read_config(find_bundle(bundle), "inference").keys()
    parser = open_workflow(bundle, "inference", {key: settings[key] for key in settings.keys() & known_ids}).parser
    cases: list[dict] = []
    with suppress(InputError), unwrap_input_errors():  # the error of the training cases has the same cause
        cases = parser.get_parsed_content("inputs")
    if cases and not any("patient" in case for case in cases):
        with suppress(InputError):  # inference does not need the patients
            assign_patients(cases, settings.get("patient_pattern"))
    return cases


def _explain_unused_files(
    data: Path, cases: Sequence[dict], records: Sequence[logging.LogRecord], summary: DataSummary
) -> None:
    """Fill in ``skipped`` and ``notes``. Every file of a directory is either part of a case or skipped."""
    used_paths = {path for case in summary.cases for path in (*case.images, *case.labels)}
    for case in [*cases, *({"image": path} for row in summary.cases for path in row.labels)]:
        with suppress(InputError, OSError):
            used_paths.update(list_input_files(case))
    messages = {}
    for record in records:
        summary.skipped |= getattr(record, "skipped_files", {})
        if not hasattr(record, "skipped_files"):
            messages[record.getMessage()] = "warning: " * (record.levelno >= logging.WARNING)
    for series in summary.series:
        if series.content == "other":
            summary.skipped |= dict.fromkeys(series.files, series.reason)
        elif used_paths.isdisjoint([series.path, *series.files]):
            summary.skipped.setdefault(series.path, f"{series} is not used")
        used_paths.update(series.files if series.content != "other" and series.path.is_dir() else ())
    reasons = {message.partition(": ")[0]: message for message in messages}
    has_schema = any("label_schema" in case for case in cases)
    for path in visible_files(data) if data.is_dir() else ():
        if path in used_paths or path in summary.skipped or (has_schema and path.name in SCHEMA_FILES):
            continue
        if message := reasons.get(str(path)):
            del messages[message]
            summary.skipped[path] = message.partition(": ")[2].removesuffix("; skipped")
        elif path.suffix.lower() in LIST_EXTENSIONS and detect_file_type(path) == "list":
            summary.skipped[path] = "is a data list; pass it instead of the directory to use its patients and split"
        elif not summary.errors:  # an error may have prevented the file's case
            file_type = f"this {extension} file" if (extension := split_extension(path)[1]) else "it"
            summary.skipped[path] = f"{Path(summary.bundle).name} does not use {file_type} as an image or a label"
    inputs = {image for case in summary.cases for image in case.images}
    summary.skipped = {path: reason for path, reason in sorted(summary.skipped.items()) if path not in inputs}
    summary.notes += [prefix + message for message, prefix in messages.items()]
