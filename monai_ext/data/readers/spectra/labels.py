"""Read the pixel labels of an imzML file from a table, a mask or polygons."""

import logging
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from monai_ext.data.datalist.lists import MISSING_VALUES, NO_CLASS
from monai_ext.data.datalist.patient_columns import find_case_column, find_patient_column
from monai_ext.data.readers.masks import format_mask_value, read_mask
from monai_ext.data.readers.scans import decode_scan
from monai_ext.data.readers.slides.polygons import read_class_polygons
from monai_ext.data.readers.spectra.imzml import ImzML
from monai_ext.data.readers.spectra.pixel_table import POSITION_COLUMNS, find_table_layout, read_columns
from monai_ext.data.readers.spectra.text import HEAD_CHARACTERS
from monai_ext.data.readers.tables import describe_encoding_error, get_column_names, read_list_text
from monai_ext.data.writers.spectra_maps import choose_map_origin, compute_grid
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import normalize_name

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["PixelLabels", "read_pixel_mask", "read_pixel_polygons", "read_pixel_table"]

logger = logging.getLogger(__name__)

# The first name takes precedence over the others.
LABEL_NAMES = ("label", "labels", "class", "annotatedclass", "annotation", "tissue", "diagnosis", "condition")
MISSING_LABELS = (*NO_CLASS, "?", "unlabeled", "unlabelled", "unannotated")
MAX_UNMATCHED_FRACTION, MAX_CELL_CHARACTERS = 0.02, 200
OTHER_ROLE = "other:"
MIN_POLYGON_OVERLAP = 0.5
SHIFTS = {
    "the table is 0-based and the file 1-based; add 1 to its coordinates": ((1, 1, 0), (1, 1, 1), (0, 0, 1)),
    "the table is 1-based and the file 0-based; subtract 1 from its coordinates": (
        (-1, -1, 0),
        (-1, -1, -1),
        (0, 0, -1),
    ),
    "the table is off by one pixel along one axis": ((1, 0, 0), (0, 1, 0), (-1, 0, 0), (0, -1, 0)),
}


@dataclass
class PixelLabels:
    """The labeled spectra of a file.

    Attributes:
        indices: the spectrum indices, ascending.
        labels: the class name of each spectrum.
        patients: the patient of each spectrum, or None if the table has no patients.
        constants: if the table has no patient column, the unused columns that have one value, by name.
    """

    indices: np.ndarray
    labels: np.ndarray
    patients: np.ndarray | None = None
    constants: dict[str, str] = field(default_factory=dict)


def read_pixel_table(
    path: StrPath, source: ImzML, label_column: str | int | None = None, patient_column: str | int | None = None
) -> PixelLabels:
    """Read labels from a table with the columns x, y, z (for a 3D file), a label and optionally a patient.

    A pixel is unlabeled if it has no row, or if its label is empty or NA. A table that is not aligned with the file's
    pixels raises `InputError`; it is never shifted.

    Args:
        path: the table. Without a header, its first two columns are x and y.
        source: the file that the table labels.
        label_column: a column name or 1-based number. Defaults to the column with a standard name, such as ``label``,
            or else to the only remaining column.
        patient_column: a column name or 1-based number. Defaults to the column with a standard name, if any.
    """
    layout = find_table_layout(path, read_list_text(path, HEAD_CHARACTERS))
    table = read_columns(path, layout, _assign_roles(path, layout[2], label_column, patient_column))
    others = {role: table.pop(role).cat.categories for role in list(table) if role.startswith(OTHER_ROLE)}
    constants = {
        role.removeprefix(OTHER_ROLE): values[0].strip() for role, values in others.items() if len(values) == 1
    }
    if "y" not in table:
        raise InputError(f"{path}: has a column x but no column y")
    if "z" not in table and np.ptp(source.coordinates[:, 2]):
        raise InputError(f"{path}: has no column z, but {source.path.name} has several sections")
    _check_cell_lengths(path, table)
    labels = _map_cells(table["label"], lambda text: "" if text.casefold() in MISSING_LABELS else _clean_text(text))
    if not (is_labeled := labels != "").any():
        raise InputError(f"{path}: has no labeled pixel")
    if error := next(filter(None, map(describe_encoding_error, np.unique(labels).tolist())), None):
        raise InputError(f"{path}: {error}")
    positions = np.full((len(table), 3), float(source.coordinates[0, 2]))
    for index, axis in enumerate("xyz" if "z" in table else "xy"):
        positions[:, index] = _map_cells(table[axis], _parse_coordinate)
        is_invalid = np.isnan(positions[:, index]) & is_labeled
        _reject_rows(path, table, is_invalid, f"{{{axis}!r:.40}} is not an integer pixel coordinate (digits only)")
    has_position, positions = ~np.isnan(positions).any(1), np.nan_to_num(positions).astype(np.int64)
    patients = _read_patients(path, table, is_labeled)
    rows = np.flatnonzero(is_labeled)
    rows = rows[_deduplicate_pixels(path, table[is_labeled], positions[rows])]
    _check_alignment(path, source, positions[has_position], only_shifts=True)
    _check_alignment(path, source, positions[rows])
    matches = _match_positions(source.coordinates, positions[rows])
    rows = rows[matches[matches >= 0]]
    return PixelLabels(
        np.flatnonzero(matches >= 0), labels[rows], None if patients is None else patients[rows], constants
    )


def read_pixel_mask(path: StrPath, source: ImzML) -> PixelLabels:
    """Read labels from an image with one pixel per spectrum, where x is the column and y the row.

    A label is the pixel value as text. The image must have the size of the file's maps, the size declared in its
    header, or the size of the bounding box of the measured pixels.
    """
    values = read_mask(path, decode_scan(Path(path)))
    values = values.T[..., None] if values.ndim == 2 else values
    origin, size = compute_grid(source.coordinates)
    corner = source.coordinates.min(0)
    origins = {(*(size + origin - corner).tolist(),): corner, (*size.tolist(),): origin}
    if source.stated_size and (origin[:2] == 1).all():
        origins[*source.stated_size, int(size[2])] = origin
    if values.shape not in origins:
        actual, expected = (" x ".join(map(str, shape[: 2 + (size[2] > 1)])) for shape in (values.shape, size))
        raise InputError(f"{path}: the mask is {actual} pixels, but {source.path.name} is {expected}")
    unique, inverse = np.unique(values[tuple((source.coordinates - origins[values.shape]).T)], return_inverse=True)
    return PixelLabels(np.arange(len(source)), np.array(list(map(format_mask_value, unique.tolist())))[inverse])


def read_pixel_polygons(path: StrPath, source: ImzML) -> PixelLabels:
    """Read labels from named polygons that were drawn on an image from `write_ion_images`.

    The formats are those of `read_class_polygons`. A pixel has the class of the polygon that contains its center.
    """
    import shapely

    if np.ptp(source.coordinates[:, 2]):
        raise InputError(f"{path}: polygons cannot label {source.path.name}, which has several sections; use a table")
    regions = read_class_polygons(path)
    if "" in regions:
        raise InputError(f"{path}: has a polygon without a class; give every polygon a class, such as tumor")
    x, y, _ = (source.coordinates - choose_map_origin(source.coordinates) + 0.5).T
    bounds, labels = shapely.box(0, 0, x.max() + 0.5, y.max() + 0.5), np.full(len(source), "", object)
    for name, region in regions.items():
        is_inside = shapely.contains_xy(region, x, y)
        if not is_inside.any() or region.intersection(bounds).area < MIN_POLYGON_OVERLAP * region.area:
            raise InputError(
                f"{path}: the polygons of {name!r} lie outside the measured pixels of {source.path.name}; draw them on "
                f"its ion image at the original size, {bounds.bounds[2]:.0f} x {bounds.bounds[3]:.0f} pixels"
            )
        labels[is_inside] = _clean_text(name)
    if not (labels != "").any():
        raise InputError(f"{path}: has no labeled pixel")
    return PixelLabels(np.flatnonzero(labels != ""), labels[labels != ""].astype(str))


def normalize_label(label: str) -> str:
    """Normalize a class name for comparison: ignore case, spacing, a trailing period and a spreadsheet's ".0"."""
    return re.sub(r"(?<=\d)\.0$|(?<=\w)\.$", "", _clean_text(label).casefold())


def _clean_text(text: str) -> str:
    return unicodedata.normalize("NFKC", " ".join(text.split()))


def _assign_roles(
    path: StrPath, header: list[str], label_column: str | int | None, patient_column: str | int | None
) -> list[str | None]:
    """Return the role of each header cell: ``x``, ``y``, ``z``, ``label``, ``patient``, an unused one's or None."""
    roles = get_column_names(header, POSITION_COLUMNS)
    cells = [dict.fromkeys(header, "filled")]
    default = normalize_name(find_patient_column(cells) or find_case_column(cells) or "patient")
    if (index := _find_column(path, header, roles, "patient_column", patient_column, (default,))) is not None:
        roles[index] = "patient"
    unassigned = [index for index, cell in enumerate(header) if cell.strip() and not roles[index]]
    if (index := _find_column(path, header, [], "label_column", label_column, LABEL_NAMES)) is None:
        if len(unassigned) != 1:
            raise InputError(f"{path}: cannot identify the label column among {', '.join(header)}; set label_column")
        index = unassigned[0]
    if roles[index]:
        raise InputError(f"{path}: the column {header[index]!r} cannot be both {roles[index]} and the label")
    roles[index] = "label"
    if "patient" not in roles and (unused := [header[other] for other in unassigned if other != index]):
        logger.info("%s: has no patient column; set patient_column if it is one of %s.", path, ", ".join(unused))
        names = list(map(normalize_name, header))
        for other in (other for other in unassigned if names[other] and names.count(names[other]) == 1):
            roles[other] = roles[other] or OTHER_ROLE + header[other]
    return roles


def _find_column(
    path: StrPath, header: list[str], roles: list, setting: str, requested: str | int | None, defaults: tuple[str, ...]
) -> int | None:
    """Return the index of the `requested` column, which must have no role yet, or else of one named in `defaults`."""
    names = list(map(normalize_name, header))
    if requested is None:
        matches = [names.index(name) for name in defaults if name in names]
        if len(matches) > 1 and defaults[0] not in names:
            candidates = " and ".join(repr(header[index]) for index in matches[:2])
            raise InputError(f"{path}: the columns {candidates} are ambiguous; set {setting}")
        return matches[0] if matches else None
    name = normalize_name(requested)
    index = names.index(name) if name in names else int(name) - 1 if name.isdecimal() else -1
    if not 0 <= index < len(header) or not names[index] or any(roles[index : index + 1]):
        raise InputError(f"{path}: has no column {requested!r} for {setting}; its columns are {', '.join(header)}")
    return index


def _map_cells(column: "pd.Series", convert: Callable[[str], object]) -> np.ndarray:
    """Convert a categorical column, calling `convert` once per distinct value."""
    return np.array([convert(cell.strip()) for cell in column.cat.categories.tolist()])[column.cat.codes.to_numpy()]


def _reject_rows(path: StrPath, table: "pd.DataFrame", is_invalid: np.ndarray, cause: str) -> None:
    """Raise `InputError` for the first invalid row. `cause` is formatted with that row's cells."""
    if is_invalid.any():
        row = table.iloc[is_invalid.argmax()]
        raise InputError(f"{path}, line {row.name}: {cause.format(**row)}")


def _check_cell_lengths(path: StrPath, table: "pd.DataFrame") -> None:
    """Reject long cells, because a NumPy string array allocates the maximum length for every row."""
    for role, column in table.items():
        cause = f"the {role} cell has more than {MAX_CELL_CHARACTERS} characters; check for an unclosed quote"
        _reject_rows(path, table, _map_cells(column, len) > MAX_CELL_CHARACTERS, cause)


def _parse_patient(text: str) -> str:
    """Return the patient ID in a cell, without the ".0" that pandas appends to a column with missing values."""
    return "" if text.casefold() in MISSING_VALUES else re.sub(r"^(\d+)\.0$", r"\1", _clean_text(text))


def _read_patients(path: StrPath, table: "pd.DataFrame", is_labeled: np.ndarray) -> np.ndarray | None:
    if "patient" not in table:
        return None
    patients = _map_cells(table["patient"], _parse_patient)
    if (patients == "").all():
        return None
    _reject_rows(path, table, (patients == "") & is_labeled, "has no patient, but other rows have one")
    return patients


def _deduplicate_pixels(path: StrPath, table: "pd.DataFrame", positions: np.ndarray) -> np.ndarray:
    """Return a mask of the first row at each position. Duplicates must agree in label and patient."""
    first_rows = _match_positions(positions, positions)
    is_first = first_rows == np.arange(len(table))
    for role in {"label", "patient"} & set(table) if not is_first.all() else ():
        values = _map_cells(table[role], normalize_label)
        _reject_rows(path, table, values != values[first_rows], f"repeats x {{x}}, y {{y}} with a different {role}")
    return is_first


def _parse_coordinate(text: str) -> float:
    """Return the integer value of `text`, or NaN if it is not an integer."""
    try:
        number = float(re.sub(r",(?=0{1,2}$)", ".", text))
    except ValueError:
        return np.nan
    return number if number.is_integer() and abs(number) < 2**53 else np.nan


def _match_positions(queries: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return, for each row of `queries`, the index of the first equal row of `reference`, or -1."""
    positions = np.concatenate([reference, queries])
    order = np.lexsort(positions.T)
    starts_group = np.append(True, np.diff(positions[order], axis=0).any(1))
    first = np.empty(len(positions), int)
    first[order] = order[starts_group][starts_group.cumsum() - 1]
    return np.where(first < len(reference), first, -1)[len(reference) :]


def _check_alignment(path: StrPath, source: ImzML, positions: np.ndarray, only_shifts: bool = False) -> None:
    """Reject `positions` that do not match the file's pixels, or warn if only a few do not.

    Unlabeled rows may lie outside the measured region, so `only_shifts` reports only a certain misalignment.
    """

    def count_unmatched(shifted: np.ndarray) -> int:
        return int((_match_positions(shifted, source.coordinates) < 0).sum())

    is_unmatched = _match_positions(positions, source.coordinates) < 0
    if not (unmatched_count := int(is_unmatched.sum())):
        return
    x, y, _ = positions[is_unmatched.argmax()]
    summary = f"{unmatched_count} of its {len(positions)} pixels, such as x {x}, y {y}, are not in {source.path.name}"
    corrections = [(count_unmatched(positions + shift), cause) for cause, shifts in SHIFTS.items() for shift in shifts]
    corrections.append((count_unmatched(positions[:, [1, 0, 2]]), "x and y are swapped"))
    corrected_count, cause = min(corrections, key=lambda correction: correction[0])
    is_outside = (positions < compute_grid(source.coordinates)[0]).any()
    if only_shifts and corrected_count and not is_outside:
        return
    if corrected_count < unmatched_count or unmatched_count > MAX_UNMATCHED_FRACTION * len(positions) or is_outside:
        hint = f". Probable cause: {cause}" if 2 * corrected_count <= unmatched_count else ""
        raise InputError(f"{path}: table is misaligned: {summary}{hint}")
    logger.warning("%s: %s; those rows are ignored.", path, summary)
