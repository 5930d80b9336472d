"""Find the patient among the columns of a data list, and detect unrecognized columns that may be the patient."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from monai_ext.data.datalist.path_tokens import MAX_CATEGORY_COUNT, split_words
from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import normalize_name

logger = logging.getLogger(__name__)

_PERSON = (
    "patient|pat|pt|subject|subj|sub|participant|person|individual|donor|proband|volunteer|animal|mouse|rat|"
    "paciente|paziente|patienten"
)
_ID_WORD = "id|ids|no|nr|num|number|nummer|code|key|identifier|index|idx|uid|uuid|barcode|mrn"
_QUALIFIER = "(?:anon|anonymized|anonymised|anonymous|deid|deidentified|pseudo|study|unique|original|bcr|dicom)?"
# Normalized column names, from the most to the least certain.
_PATIENT_COLUMNS = [
    re.compile(pattern)
    for pattern in (
        "patient",
        f"{_QUALIFIER}(?:{_PERSON})s?(?:{_ID_WORD})|(?:id|no|nr)(?:{_PERSON})",
        "pid|mrn|eid|usubjid|medicalrecord(?:number|no)?|nhs(?:number|no)|hospitalnumber|pseudonym|anonid",
        f"{_QUALIFIER}(?:{_PERSON})s?(?:name)?",
    )
]
_CASE_COLUMN = re.compile(f"cases?(?:{_ID_WORD}|name|submitterid)?")
_FLAGS = frozenset(("", "0", "1", "yes", "no", "true", "false", "case", "control"))
_ATTRIBUTE_WORDS = split_words(
    "age sex gender race ethnicity bmi weight height width depth size shape area volume diameter spacing thickness "
    "mpp resolution magnification x y z row col slice slices frame frames tile count fold modality sequence "
    "view side laterality jaw stain scanner manufacturer vendor device protocol kvp diagnosis dx grade stage "
    "score type subtype class category pathology histology finding findings organ anatomy status quality note notes "
    "comment comments description remark remarks reader rater annotator year month weekday timepoint visit "
    "institute institution hospital country city source dataset format license"
)


def find_patient_column(rows: Sequence[Mapping[str, str]]) -> str | None:
    """Return the column of `rows` that identifies the patient, or None. Empty columns do not count."""
    columns = _list_filled_columns(rows)
    matches = (name for pattern in _PATIENT_COLUMNS for name in columns if pattern.fullmatch(normalize_name(name)))
    return next(matches, None)


def find_case_column(rows: Sequence[Mapping[str, str]]) -> str | None:
    """Return the column such as ``Case ID``, which is the patient or one of the patient's examinations, or None."""
    for name in _list_filled_columns(rows):
        if _CASE_COLUMN.fullmatch(normalize_name(name)) and {row.get(name, "").casefold() for row in rows} - _FLAGS:
            return name
    return None


def _list_filled_columns(rows: Sequence[Mapping[str, str]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name, value in row.items() if value))


def check_grouping_columns(
    source: object, rows: Sequence[Mapping[str, str]], patients: Sequence[object], is_strict: bool = True
) -> None:
    """Report the columns of `rows` in which different `patients` share a value.

    With `is_strict`, a column that may be a patient ID raises `InputError`, and any other gets a warning. Without it,
    only the former gets a warning.
    """
    for name in _list_filled_columns(rows):
        groups = defaultdict(set)
        for row, patient in zip(rows, patients, strict=True):
            if value := row.get(name):
                groups[value.casefold()].add(patient)
        shared_values = [value for value, members in groups.items() if len(members) > 1]
        may_be_identifier = _may_be_identifier(name, groups)
        if len(groups) < 2 or not shared_values or not (is_strict or may_be_identifier):
            continue
        if is_strict and may_be_identifier:
            raise InputError(
                f"{source}: has no patient column, but rows share values such as {shared_values[0]!r} in the column "
                f"{name!r}. Is that the patient? If so, rename the column to 'patient'. If not, add a 'patient' "
                "column, or --set patient_pattern='.+' if every file is a different patient"
            )
        logger.warning(
            "%s: the column %r groups rows, but is not used. If it is the patient, rename it to 'patient'.",
            source,
            name,
        )


def _may_be_identifier(name: str, values: Collection[str]) -> bool:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if _ATTRIBUTE_WORDS.intersection(words) or _are_measurements(values):
        return False
    has_id_word = any(re.fullmatch(f"{_ID_WORD}|name", word) for word in words)
    has_codes = all(re.search(r"\d\d|\D\d", value) for value in values)
    return len(values) > MAX_CATEGORY_COUNT or has_id_word or has_codes


def _are_measurements(values: Iterable[str]) -> bool:
    return any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", value) for value in values)
