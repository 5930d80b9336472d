"""Read the rows of a CSV or Decathlon JSON data list, and resolve their paths."""

import re
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import Any

from monai_ext.data.datalist.nnunet import parse_label_schema, read_dataset_json
from monai_ext.data.datalist.patient_columns import find_case_column, find_patient_column
from monai_ext.data.datalist.roles import SPLIT_NAMES
from monai_ext.data.readers.channel_files import FIRST_CHANNEL_SUFFIX, describe_channel_files, list_channel_files
from monai_ext.data.readers.file_types import SCAN_EXTENSIONS, TABLE_EXTENSIONS
from monai_ext.data.readers.slides.polygons import POLYGON_EXTENSIONS
from monai_ext.data.readers.tables import describe_encoding_error, get_column_names, read_table
from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import split_extension

COLUMNS = {
    "image": ("images", "imagepath", "imagefile", "img", "file", "filename", "filepath", "path"),
    "label": ("labels", "labelpath", "labelfile", "mask", "masks", "maskpath", "maskfile", "class"),
    "patient": (),  # `find_patient_column` chooses among the synonyms, of which a list may have several
    "lab": ("labs", "laboratory", "site", "centre", "center"),
    "split": ("set", "subset"),
}
NO_CLASS = ("", "na", "n/a", "#n/a", "nan", "null")
MISSING_VALUES = (*NO_CLASS, "-")  # "-" is a valid class name, the opposite of "+"


def read_list(path: Path, labels: str | None) -> list[dict]:
    """Return the cases of the data list `path`. An invalid case has its error in ``error``. See `read_cases`.

    Unless a column certainly names the patient, ``other_columns`` holds a case's unrecognized cells.
    """
    schema = None
    if path.suffix.lower() == ".json":
        content = read_dataset_json(path)
        rows, schema = _parse_json_rows(path, content), parse_label_schema(path, content)
    else:
        rows = {f"line {line}": row for line, row in read_table(path, COLUMNS, "image", other_columns=True).items()}
    return parse_rows(path, rows, labels, schema)


def parse_rows(path: Path, rows: dict[str, dict[str, Any]], labels: str | None, schema: Any = None) -> list[dict]:
    """Return one case for each of the `rows` of the list `path`, which are keyed by their location in it."""
    patient_column = find_patient_column(list(rows.values()))
    id_column = patient_column or find_case_column(list(rows.values()))
    cases = []
    for location, row in rows.items():
        row["patient"] = row.pop(id_column or "patient", "")
        case = _parse_case(row, f"{path}, {location}", path.parent, labels, id_column is not None)
        if patient_column is None:
            cells = {name: "" if cell.casefold() in MISSING_VALUES else cell for name, cell in _get_other_cells(row)}
            case["other_columns"] = cells
        cases.append(case | ({"label_schema": schema} if schema and labels == "file" else {}))
    return cases


def is_directory_description(path: Path) -> bool:
    """Return whether `path` is a ``dataset.json`` of nnU-Net v2 that describes its directory without listing cases."""
    content = read_dataset_json(path) if path.suffix.lower() == ".json" else None
    return isinstance(content, dict) and "file_ending" in content and not {"dataset", "training"} & content.keys()


def _get_other_cells(row: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, cell) for name, cell in row.items() if name not in COLUMNS]


def _parse_json_rows(path: Path, content: Any) -> dict[str, dict[str, Any]]:
    sections = content if isinstance(content, dict) else {"training": content}
    if isinstance(sections.get("dataset"), dict):  # nnU-Net v2
        sections = {"training": list(sections["dataset"].values())}
    rows = {}
    for section, entries in sections.items():
        split = SPLIT_NAMES.get(section.lower())
        if split is None or entries is None:
            continue
        if not isinstance(entries, list):
            raise InputError(f"{path}: '{section}' must be a list of cases")
        for number, entry in enumerate(entries, 1):
            fields = entry if isinstance(entry, dict) else {"image": entry}
            row: dict[str, Any] = {} if split == "train" else {"split": split}
            for (key, value), name in zip(fields.items(), get_column_names(list(fields), COLUMNS), strict=True):
                value = value[0] if isinstance(value, list) and len(value) == 1 else value
                if name == "label" and isinstance(value, dict):
                    row[name] = {class_name: str(file).strip() for class_name, file in value.items()}
                elif name in ("image", "label") and isinstance(value, list):
                    row[name] = [str(file).strip() for file in value] or ""
                elif name and isinstance(value, list | dict):
                    raise InputError(f"{path}, {section} {number}: '{key}' must be one value, not several")
                elif value is not None and not isinstance(value, list | dict):
                    row[name or key] = str(value).strip()
            rows[f"{section} {number}"] = row
    if not rows:
        raise InputError(f"{path}: has no cases under 'training', 'validation' or 'test'")
    return rows


def _parse_case(
    row: dict[str, Any], location: str, list_directory: Path, labels: str | None, has_patients: bool
) -> dict:
    case: dict = {
        name: _drop_decimal_point(unicodedata.normalize("NFKC", " ".join(row[name].split())))
        for name in ("patient", "lab", "split")
        if row.get(name, "").casefold() not in MISSING_VALUES
    }
    errors = []

    def locate_file(name: str, text: str) -> Path:
        path = locate_listed_file(text, list_directory)
        if path.exists():
            return path
        stem = split_extension(path)[0]
        first_channel = path.parent / path.name.replace(stem, stem + FIRST_CHANNEL_SUFFIX, 1)
        if name == "image" and first_channel.is_file():  # nnU-Net v1 lists x.nii.gz for x_0000.nii.gz
            case.update(describe_channel_files(list_channel_files(first_channel)))
            return first_channel
        hint = f"; the list {encoding_error}" if (encoding_error := describe_encoding_error(text)) else ""
        errors.append(f"{name} '{text}' does not exist{hint}")
        return path

    image, label = row.get("image", ""), row.get("label", "")
    if isinstance(image, list):
        case |= describe_channel_files([locate_file("image", text) for text in image])
    elif image.casefold() in MISSING_VALUES:
        errors.append("the image column is empty")
    else:
        case["image"] = locate_file("image", image)
    if labels == "either" and isinstance(label, str):
        extensions = *SCAN_EXTENSIONS, *TABLE_EXTENSIONS, *POLYGON_EXTENSIONS
        is_file_name = label.casefold().removesuffix(".gz").endswith(extensions)
        labels = "file" if is_file_name or label.casefold() in NO_CLASS else "class"
    if labels == "file" and isinstance(label, dict):
        case["label"] = {class_name: locate_file("label", text) for class_name, text in label.items()}
    elif labels == "file" and isinstance(label, list):
        case["label"] = [locate_file("label", text) for text in label]
    elif labels and not isinstance(label, str):
        errors.append("'label' must be one value, not several")
    elif labels == "file" and label.casefold() not in MISSING_VALUES:
        case["label"] = locate_file("label", label)
    elif labels == "class" and label:
        case["label"] = _drop_decimal_point(label)
        if encoding_error := describe_encoding_error(label):
            errors.append(f"the list {encoding_error}")
    if "split" in case:
        case["split"] = SPLIT_NAMES.get(case["split"].lower())
        if case["split"] is None:
            errors.append(f"split is '{row['split']}'; expected train, val or test")
    if has_patients and "patient" not in case and (labels is None or "label" in case):
        errors.append("has no patient, while other rows have one")
    return {**case, "location": location} | ({"error": f"{location}: {'; '.join(errors)}"} if errors else {})


def _drop_decimal_point(cell: str) -> str:
    """Undo the conversion of whole numbers to floats, which pandas makes in a column with an empty cell."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def locate_listed_file(text: str, list_directory: Path) -> Path:
    """Resolve the path `text` against `list_directory`, allowing for Windows syntax and either Unicode form."""
    windows_path = PureWindowsPath(text)
    candidates = [list_directory / Path(text.replace("\\", "/")).expanduser(), list_directory / text]
    candidates += [list_directory / unicodedata.normalize(form, windows_path.as_posix()) for form in ("NFC", "NFD")]
    if windows_path.drive:
        # For a list that was copied from Windows with its data, use the path components after the list's directory.
        parts = windows_path.parts
        candidates += [
            list_directory.joinpath(*parts[index + 1 :])
            for index, part in enumerate(parts)
            if part == list_directory.name
        ]
    return next((path for path in candidates if path.exists()), candidates[0])
