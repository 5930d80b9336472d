"""Identify patients by their DICOM headers, allowing for anonymizers that give everyone the same ID or none."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from monai_ext.data.readers.dicom.headers import get_text, open_dataset, read_header
from monai_ext.data.readers.dicom.selection import select_series
from monai_ext.data.readers.file_types import is_dicom
from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import normalize_name, visible_files

_PLACEHOLDER = re.compile(
    r"0*|x+|(?:anon|anonymous|anonymi[sz]ed|anonym|deidentified|removed|redacted|unknown|none|null|na|no|dummy|default|"
    r"test|patient|id|name)+"
)


def read_dicom_patients(cases: Sequence[dict]) -> tuple[list[str | None], list[str | None]]:
    """Return the patient and the StudyInstanceUID of each case, with None where they are unknown or uninformative."""
    files = list(map(_find_dicom_file, cases))
    headers = [read_header(file) if file else None for file in files]
    patient_ids = _keep_informative([header.patient_id if header else None for header in headers])
    if not any(patient_ids):
        # Some anonymizers keep the pseudonym in the name. It may be a real name, so no output gets it.
        names = _keep_informative([_read_patient_name(file) if file else None for file in files])
        numbers = {name: f"patient_{number}" for number, name in enumerate(sorted(set(filter(None, names))), 1)}
        patient_ids = [numbers.get(name or "") for name in names]
    return patient_ids, _keep_informative([header.study_uid if header else None for header in headers])


def _find_dicom_file(case: dict) -> Path | None:
    """Return a file of the case's series. A directory may hold the series of several patients."""
    if not case["image"].is_dir():
        return case["image"] if is_dicom(case["image"]) else None
    if case.get("series") is not None:
        with suppress(InputError):  # reported when the case is read
            return select_series(case["image"], case["series"]).files[0]
    return next(filter(is_dicom, visible_files(case["image"])), None)


def _read_patient_name(path: Path) -> str | None:
    with suppress(InputError), open_dataset(path, stop_before_pixels=True) as dataset:
        return get_text(dataset, "PatientName")
    return None


def _keep_informative(values: Sequence[str | None]) -> list[str | None]:
    """Replace placeholders with None, and all values if they are equal."""
    kept = [value if value and not _PLACEHOLDER.fullmatch(normalize_name(value)) else None for value in values]
    return kept if len(set(kept)) > 1 else [None] * len(kept)
