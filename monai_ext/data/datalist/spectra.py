"""Find the cases for spectrum classification. A case is a single spectrum or one patient's pixels in an imzML file."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.datalist.cases import collect_cases, read_cases
from monai_ext.data.datalist.inputs import read_inputs
from monai_ext.data.datalist.layouts import read_layout
from monai_ext.data.datalist.lists import COLUMNS
from monai_ext.data.readers.file_types import LIST_EXTENSIONS, SCAN_EXTENSIONS, TABLE_EXTENSIONS
from monai_ext.data.readers.slides.polygons import POLYGON_EXTENSIONS
from monai_ext.data.readers.spectra.imzml import ImzML
from monai_ext.data.readers.spectra.labels import (
    normalize_label,
    read_pixel_mask,
    read_pixel_polygons,
    read_pixel_table,
)
from monai_ext.data.readers.spectra.pixel_table import find_table_layout
from monai_ext.data.readers.spectra.source import TEXT_EXTENSIONS, is_imzml, open_spectra, summarize_mz
from monai_ext.data.readers.spectra.text import HEAD_CHARACTERS, is_spectrum_text
from monai_ext.data.readers.tables import HEADER_SEARCH_ROWS, find_header, read_list_text
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension, visible_files

__all__ = ["read_spectra_cases", "read_spectra_inputs"]

logger = logging.getLogger(__name__)


def read_spectra_cases(
    source: StrPath | None,
    patient_pattern: str | None = None,
    label_column: str | int | None = None,
    patient_column: str | int | None = None,
) -> list[dict]:
    """Read the cases, like `read_cases`, for spectra whose label is a class, a pixel table, a mask or polygons.

    A file whose table names several patients gives one case per patient. Each case has ``pixels``, the indices of its
    labeled spectra, their ``pixel_labels``, and the names of its classes in ``label``.

    Args:
        source: a data list, a directory, or an imzML file or pixel table with its counterpart in the same directory.
        patient_pattern: see `read_cases`.
        label_column: see `read_pixel_table`.
        patient_column: see `read_pixel_table`.
    """
    divide = partial(_split_by_patient, label_column=label_column, patient_column=patient_column)
    cases = read_cases(source, "either", patient_pattern, collect=_collect_labeled, divide=divide)
    _check_listed_patients(cases)
    if cases and all("label_file" in case for case in cases) and len({case["patient"] for case in cases}) == 1:
        logger.warning(
            "Treating all pixels as one patient. If the pixel table has a patient column, set patient_column."
        )
    return cases


def read_spectra_inputs(sources: StrPath | Sequence[StrPath] | None, output_dir: StrPath | None = None) -> list[dict]:
    """Read the inputs, like `read_inputs`. A CSV file is detected as a spectrum or a data list from its content."""
    return read_inputs(sources, output_dir=output_dir, collect=_collect_unlabeled)


def detect_file_type(path: Path) -> str | None:
    """Return ``imzml``, ``spectrum``, ``list``, ``pixels`` (a table or GeoJSON), ``mask``, other ``text`` or None."""
    extension = split_extension(path)[1]
    if is_imzml(path) or extension in SCAN_EXTENSIONS:
        return "imzml" if is_imzml(path) else "mask"
    if extension == ".geojson":  # instruments write .xml and .json files of their own
        return "pixels"
    if extension.removesuffix(".gz") not in TABLE_EXTENSIONS:
        return None
    text, layout = "", None
    with suppress(InputError):
        text = read_list_text(path, HEAD_CHARACTERS)
        layout = find_table_layout(path, text)
    lines = text.split("\n", HEADER_SEARCH_ROWS)
    is_spectrum = extension in TEXT_EXTENSIONS and is_spectrum_text(text)
    if layout and sum(map(bool, layout[2])) > 2 and (layout[1] or not is_spectrum):  # a spectrum's header may be X, Y
        return "pixels"
    if is_spectrum:
        return "spectrum"
    with suppress(InputError), reading(path, "text"):
        find_header(path, text, COLUMNS, "image")
        return "list"
    # A corrupt spectrum must be reported when it is read, whereas a table of clinical data is ignored.
    rows = [line for line in lines[:-1] if line.strip()]
    is_other_table = len(rows) > 1 and all(re.search(r"[^\W\deE_]", row) and re.search("[,;|\t]", row) for row in rows)
    return "spectrum" if extension in (".csv", ".csv.gz") and not is_other_table else "text"


def _group_files_by_type(directory: Path) -> dict[str | None, list[Path]]:
    files: dict[str | None, list[Path]] = defaultdict(list)
    for path in visible_files(directory):
        files[detect_file_type(path)].append(path)
    if not files["imzml"] and not files["spectrum"]:
        raise InputError(f"{directory}: contains no spectra (.imzML, or CSV files of m/z and intensity)")
    for path in files["text"]:
        logger.warning("%s: skipped: neither a spectrum nor a pixel table.", path)
    return files


def _is_list(path: Path) -> bool:
    return path.suffix.lower() in LIST_EXTENSIONS and path.is_file() and detect_file_type(path) != "spectrum"


def _collect_unlabeled(source: Path) -> list[dict]:
    if source.is_dir():
        files = _group_files_by_type(source)
        return [{"image": path} for path in sorted(files["imzml"] + files["spectrum"])]
    return collect_cases(source, None, ()) if _is_list(source) else [{"image": source}]


def _collect_labeled(source: Path) -> list[dict]:
    if source.is_dir():
        return _collect_directory(source)
    file_type = detect_file_type(source) if source.is_file() else None
    if file_type not in ("imzml", "pixels"):
        return collect_cases(source, "either", ())
    with suppress(InputError):  # a data list may have additional columns named x and y
        if file_type == "pixels" and not any("error" in case for case in collect_cases(source, None, ())):
            return collect_cases(source, "either", ())
    sibling_types = {path: detect_file_type(path) for path in visible_files(source.parent, deep=False)}
    images = [path for path, sibling_type in sibling_types.items() if sibling_type == "imzml"]
    labels = (
        [source]
        if file_type == "pixels"
        else [path for path, sibling_type in sibling_types.items() if sibling_type in ("pixels", "mask")]
    )
    paired, _ = _pair_files(source.parent, images, labels)
    cases = [case for case in paired if source in (case["image"], case.get("label"))]
    if not _has_label_or_error(cases):
        raise InputError(f"{source}: no matching imzML or label file; use a data list with the columns image and label")
    return cases


def _has_label_or_error(cases: list[dict]) -> bool:
    return any("label" in case or "error" in case for case in cases)


def _collect_directory(directory: Path) -> list[dict]:
    files = _group_files_by_type(directory)
    cases, warnings = _pair_files(directory, files["imzml"], files["pixels"] + files["mask"])
    if _has_label_or_error(cases):
        warnings += [f"{path}: skipped: not a pixel table." for path in files["spectrum"]]
    else:
        cases, warnings = read_layout(directory, sorted(files["imzml"] + files["spectrum"]), "class")
    for warning in warnings:
        logger.warning(warning)
    if files["list"] and not _has_label_or_error(cases):
        raise InputError(
            f"{directory}: has no class subdirectories. If {files['list'][0]} lists the labels, pass that file"
        )
    return cases


def _pair_files(directory: Path, images: list[Path], labels: list[Path]) -> tuple[list[dict], list[str]]:
    """Pair each imzML file with a label file by mask naming conventions, or else with a table in its directory."""
    tables: dict[Path, list[Path]] = defaultdict(list)
    for table in (path for path in labels if split_extension(path)[1] not in SCAN_EXTENSIONS):
        siblings = [image for image in images if image.parent == table.parent]
        name_matches = [image for image in siblings if re.match(rf"(?i){re.escape(image.stem)}[ _.-]", table.name)]
        if name_matches or len(siblings) == 1:
            tables[max(name_matches or siblings, key=lambda image: len(image.stem))].append(table)
    layout_cases, warnings = read_layout(directory, sorted(images + labels), "file")
    cases = [case for case in layout_cases if is_imzml(case["image"])]
    for case in (case for case in cases if "label" not in case and tables[case["image"]]):
        case["label"], *others = tables[case["image"]]
        if others:
            candidates = f"both {case['label']} and {others[0]}"
            case["error"] = f"{case['image']}: {candidates} could contain its labels; pass the correct one as the data"
    used_prefixes = tuple(f"{case['label']}:" for case in cases if "label" in case)
    return cases, [warning for warning in warnings if not warning.startswith(used_prefixes)]


def _split_by_patient(case: dict, label_column: str | int | None, patient_column: str | int | None) -> list[dict]:
    source, label = open_spectra(case["image"]), case["label"]
    case = {**case, "facts": summarize_mz(source)}
    if isinstance(label, str):
        return [_create_case(case, np.arange(len(source)), np.full(len(source), label))]
    if not isinstance(source, ImzML):
        raise InputError(
            f"{case['image']}: is a single spectrum, so its label must be a class name, got the file {label}"
        )
    case |= {"label_file": label, "has_mask": split_extension(label)[1] in SCAN_EXTENSIONS}
    if case["has_mask"]:
        annotation = read_pixel_mask(label, source)
    elif split_extension(label)[1] in POLYGON_EXTENSIONS:
        annotation = read_pixel_polygons(label, source)
    else:
        annotation = read_pixel_table(label, source, label_column, patient_column)
    if annotation.constants and "patient" not in case:  # one of them may be the patient, shared with other files
        case["other_columns"] = annotation.constants | case.get("other_columns", {})
    if annotation.patients is None or (
        "patient" in case and len(set(annotation.patients)) == 1
    ):  # the data list has priority
        return [_create_case(case, annotation.indices, annotation.labels)]
    patients, inverse = np.unique(annotation.patients, return_inverse=True)
    case |= {"listed_patient": case["patient"]} if "patient" in case else {}
    return [
        _create_case(case, annotation.indices[inverse == index], annotation.labels[inverse == index])
        | {"patient": patient, "name": case["name"] + f"_{patient}" * (len(patients) > 1)}
        for index, patient in enumerate(patients.tolist())
    ]


def _check_listed_patients(cases: Sequence[dict]) -> None:
    """Reject a table with several patients if the data list assigns its file and another file to one patient.

    A patient ID on a single file only names that file. An ID shared by files is a person, who would span folds.
    """
    files = defaultdict(set)
    for case in cases:
        files[case.get("listed_patient", case["patient"])].add(case["image"])
    for case in cases:
        if len(files.get(case.get("listed_patient"), ())) > 1:
            raise InputError(
                f"{case['label_file']}: names several patients, but the data list assigns this file and another "
                f"to {case['listed_patient']!r}; use a unique patient ID in the list, or remove the table's "
                "patient column"
            )


def _create_case(case: dict, pixels: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Return `case` restricted to `pixels`. Equal class sets get the same ``label``, by which folds are stratified."""
    classes = sorted({normalize_label(name) for name in np.unique(labels).tolist()})
    label = " + ".join(classes) if "label_file" in case else case["label"]
    return {**case, "pixels": pixels, "pixel_labels": labels, "label": label}
