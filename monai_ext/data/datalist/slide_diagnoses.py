"""Read a table of slide IDs and diagnoses, and find each slide or its feature file."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from pathlib import Path

from monai_ext.data.datalist.cases import collect_cases, read_cases
from monai_ext.data.datalist.inputs import read_inputs
from monai_ext.data.datalist.lists import COLUMNS, NO_CLASS, locate_listed_file, parse_rows
from monai_ext.data.readers.file_types import TABLE_EXTENSIONS, find_images, is_dicom
from monai_ext.data.readers.images import TIFF_EXTENSIONS
from monai_ext.data.readers.slide_features import FEATURE_EXTENSIONS, is_feature_file
from monai_ext.data.readers.slides.dicom import group_dicom_slides
from monai_ext.data.readers.slides.lookup import SLIDE_EXTENSIONS
from monai_ext.data.readers.tables import find_header, read_list_text, read_table
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import normalize_name, split_extension, visible_files

__all__ = ["read_diagnosis_cases", "read_diagnosis_inputs"]

WSI_EXTENSIONS = (*SLIDE_EXTENSIONS, *TIFF_EXTENSIONS)
BAG_EXTENSIONS = (*FEATURE_EXTENSIONS, *WSI_EXTENSIONS)
SPREADSHEET_EXTENSIONS = (*TABLE_EXTENSIONS, ".xlsx", ".xls", ".ods")  # the table reader explains how to convert these
# In the order of preference, since a table often has both an ID and a file name.
COLUMN_ALIASES = {
    "image": (
        *("image", "slidepath", "slidefile", "slidefilename", *COLUMNS["image"], "slideid", "slide", "slidename"),
        *("slides", "wsi", "wsiid", "wsiname", "imageid", "imagename"),
    ),
    "label": ("label", "labels", "slidelabel", "diagnosis", "diagnoses", "dx", "class", "target", "subtype", "grade"),
}
_KNOWN_EXTENSION = re.compile(rf"(?:\.ome)?(?:{'|'.join(map(re.escape, (*BAG_EXTENSIONS, '.dcm', '.pt')))})$")


def read_diagnosis_cases(
    source: StrPath | None,
    slide_dir: StrPath | None = None,
    feature_dir: StrPath | None = None,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_pattern: str | None = None,
) -> list[dict]:
    """Return cases whose ``image`` is a slide or a feature file, and whose ``label`` is a class name.

    Args:
        source: a table, a directory with one table, or a directory with one subdirectory per class.
        slide_dir: the directory to search for slides. By default the table's directory is searched for both types.
        feature_dir: the directory to search for feature files. It takes precedence over `slide_dir`.
        slide_column: the name of the column of slide IDs or paths, if it is not a usual one.
        label_column: the name of the column of diagnoses, if it is not a usual one.
        patient_pattern: see `read_cases`.
    """

    def collect_diagnoses(path: Path) -> list[dict]:
        if path.is_dir() and len(tables := [file for file in visible_files(path, False) if _is_table(file)]) == 1:
            path = tables[0]
        if _is_table(path):
            columns = {"image": slide_column, "label": label_column}
            cases = _read_slide_table(path, columns, slide_dir, feature_dir, BAG_EXTENSIONS)
        else:
            cases = _drop_coordinate_files(collect_cases(path, "class", BAG_EXTENSIONS))
        _unify_labels(cases)
        return cases

    return read_cases(source, "class", patient_pattern, collect=collect_diagnoses)


def read_diagnosis_inputs(
    sources: StrPath | Sequence[StrPath] | None,
    slide_dir: StrPath | None = None,
    feature_dir: StrPath | None = None,
    slide_column: str | None = None,
) -> list[dict]:
    """Return the cases of slides, feature files, directories and tables. See `read_diagnosis_cases`."""
    options = BAG_EXTENSIONS, slide_dir, feature_dir, slide_column
    return read_inputs(sources, collect=lambda source: collect_slide_inputs(source, *options))


def collect_slide_inputs(
    source: Path,
    extensions: Collection[str],
    slide_dir: StrPath | None = None,
    feature_dir: StrPath | None = None,
    slide_column: str | None = None,
) -> list[dict]:
    """Return the unlabeled cases of one file, directory or table. Only files with `extensions` are searched for."""
    if _is_table(source):
        return _read_slide_table(source, {"image": slide_column}, slide_dir, feature_dir, extensions)
    if not source.is_dir() and source.suffix.lower() != ".json":
        return [{"image": source}]
    dicom_cases = [{"image": path} for path in _list_dicom_slides(source)] if source.is_dir() else []
    if dicom_cases and not find_images(source, extensions):
        return dicom_cases
    return _drop_coordinate_files(collect_cases(source, None, extensions)) + dicom_cases


class SlideIndex:
    """Finds the files with one of `extensions` under `directory` by slide ID, listing the directory at most once."""

    def __init__(self, directory: StrPath, extensions: Collection[str] = WSI_EXTENSIONS) -> None:
        self.directory, self.extensions = Path(str(directory)).expanduser().absolute(), extensions

    def find_files(self, slide_id: str) -> list[Path]:
        """Return the best matches of `slide_id`, which may be a path and may have an extension."""
        path = locate_listed_file(slide_id, self.directory)
        if path.is_file() and split_extension(path)[1] in self.extensions:
            return [path]
        matches = next(filter(None, map(self._files_by_key.get, _list_keys(path.name))), [])
        # If several files match, the ID's extension and directory decide, and then a feature file is preferred.
        preferences = (
            lambda file: file.name.casefold() == path.name.casefold(),
            lambda file: path.parent != self.directory and file.parent.name == path.parent.name,
            is_feature_file,
        )
        for is_preferred in preferences:
            matches = list(filter(is_preferred, matches)) or matches
        return list({file.resolve(): file for file in matches}.values())

    @cached_property
    def _files_by_key(self) -> dict[tuple[str, str | None], list[Path]]:
        files = defaultdict(list)
        dicom_slides = _list_dicom_slides(self.directory) if ".svs" in self.extensions else []
        for path in [*find_images(self.directory, self.extensions), *dicom_slides]:
            if not _is_coordinate_file(path):
                for key in (*_list_keys(path.name)[:2], ("barcode", path.name.casefold().partition(".")[0])):
                    files[key].append(path)
        return files


def _list_dicom_slides(directory: Path) -> list[Path]:
    """Return each DICOM slide as its directory, or as its finest level's file if it shares the directory."""
    files = group_dicom_slides(filter(is_dicom, visible_files(directory)))
    counts = Counter(file.parent for file in files)
    return [file.parent if counts[file.parent] == 1 else file for file in files]


def _list_keys(name: str) -> list[tuple[str, str | None]]:
    """Return the lookup keys of a name: as it is, as a spreadsheet's number, and as a TCGA barcode without its UUID."""
    stem = _KNOWN_EXTENSION.sub("", unicodedata.normalize("NFKC", name).casefold())
    return [("exact", stem), ("number", _normalize_number(stem)), ("barcode", stem if "tcga" in stem else None)]


def _normalize_number(text: str) -> str:
    """Return "7" for "007", "7.0", "7,00" and "7.0E+00", and any other `text` unchanged."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d\d", text):
        text = f"{Decimal(text):f}"
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", text)


def _read_slide_table(
    path: Path,
    named_columns: Mapping[str, str | None],
    slide_dir: StrPath | None,
    feature_dir: StrPath | None,
    extensions: Collection[str],
) -> list[dict]:
    aliases = {
        key: COLUMN_ALIASES[key] if name is None else (normalize_name(name),) for key, name in named_columns.items()
    }
    rows = _read_rows(path, aliases)
    if feature_dir is not None:
        index = SlideIndex(feature_dir, FEATURE_EXTENSIONS)
    else:
        index = SlideIndex(path.parent, extensions) if slide_dir is None else SlideIndex(slide_dir)
    errors = {}
    for location, row in rows.items():
        if row.get("label", "").casefold() in NO_CLASS:
            row["label"] = ""
        if not row["image"]:
            continue
        if len(files := index.find_files(row["image"])) == 1:
            row["image"] = str(files[0])
        elif not locate_listed_file(row["image"], path.parent).is_file() or files or feature_dir:
            cause = f"matches both {files[0]} and {files[1]}" if files else f"has no file under {index.directory}"
            errors[location] = f"{path}, {location}: slide '{row['image']}' {cause}; set slide_dir or feature_dir"
    cases = parse_rows(path, rows, "class" if "label" in aliases else None)
    for location, case in zip(rows, cases, strict=True):
        if location in errors:
            case["error"] = errors[location]
            case.pop("image", None)
    return cases


def _read_rows(path: Path, aliases: Mapping[str, Sequence[str]]) -> dict[str, dict[str, str]]:
    """Read the table with one column for each key of `aliases`, although several may have a matching name."""
    text = read_list_text(path)
    try:
        with reading(path, "a table"):
            delimiter, line, cells = find_header(path, text, aliases, "image")
    except InputError as error:
        raise InputError(f"{error}; name the column of slides 'slide_id', or set slide_column") from error
    names, columns = [normalize_name(cell) for cell in cells], dict(COLUMNS)
    header = ["" if name in aliases else cell for name, cell in zip(names, cells, strict=True)]
    for key, setting in (("image", "slide_column"), ("label", "label_column"))[: len(aliases)]:
        matches = [alias for alias in aliases[key] if alias in names]
        is_ambiguous = key == "label" and len(matches) > 1 and matches[0] != "label"
        if not matches or is_ambiguous or names.count(matches[0]) > 1:
            raise InputError(
                f"{path}, line {line}: {'several columns' if matches else 'no column'} may be the {key}; "
                f"set {setting} to one of: {', '.join(filter(None, cells))}"
            )
        header[names.index(matches[0])], columns[key] = key, (matches[0],)
    rows = read_table(path, columns, "image", (delimiter, line, header), other_columns=True)
    if not rows:
        raise InputError(f"{path}: lists no slides")
    return {f"line {number}": row for number, row in rows.items()}


def _unify_labels(cases: Sequence[dict]) -> None:
    """Give labels that differ only in case, spacing, a final period or number format their most frequent spelling."""
    labeled_cases = [case for case in cases if "label" in case]
    for case in labeled_cases:
        case["label"] = _normalize_number(" ".join(unicodedata.normalize("NFKC", case["label"]).split()).rstrip("."))
    counts = Counter(case["label"] for case in labeled_cases)
    spellings = {label.casefold(): label for label, _ in reversed(counts.most_common())}
    for case in labeled_cases:
        case["label"] = spellings[case["label"].casefold()]


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in SPREADSHEET_EXTENSIONS and not path.is_dir()


def _is_coordinate_file(path: Path) -> bool:
    """CLAM and TRIDENT write HDF5 files without features to a directory named ``patches``."""
    return is_feature_file(path) and path.parent.name == "patches"


def _drop_coordinate_files(cases: list[dict]) -> list[dict]:
    return [case for case in cases if "image" not in case or not _is_coordinate_file(case["image"])] or cases
