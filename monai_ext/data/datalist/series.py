"""Apply the ``series`` setting to cases."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from monai_ext.data.datalist.skipped import log_skipped_files
from monai_ext.data.readers.dicom.selection import SeriesSelector, filter_series, format_series, prefer_direct_series
from monai_ext.data.readers.dicom.series import DicomSeries, list_dicom_series
from monai_ext.data.readers.file_types import is_dicom
from monai_ext.data.readers.images import TIFF_EXTENSIONS
from monai_ext.utils.errors import InputError


def select_case_series(cases: Sequence[dict], selector: SeriesSelector) -> list[dict]:
    """Skip the DICOM cases that do not match `selector`, and set ``series`` where a path holds several images.

    A row of a data list is never skipped: if nothing matches, it fails when it is read.
    """
    if selector is None:
        return list(cases)
    series_by_case = [_list_case_series(case) for case in cases]
    # Within a study, the description "T1" must not also select "T1 post".
    studies = defaultdict(list)
    for series in (series for case_series in series_by_case for series in case_series):
        studies[series.patient_id, series.study_uid].append(series)
    matches = {series for study in studies.values() for series in filter_series(study, selector)}
    selected: list[dict] = []
    skipped: dict[Path, str] = {}
    for case, case_series in zip(cases, series_by_case, strict=True):
        if not case_series:
            is_tiff = "image" in case and case["image"].suffix.lower() in TIFF_EXTENSIONS
            selected.append({**case, "series": selector} if is_tiff else case)
        elif "location" in case or matches.intersection(case_series):
            selected.append({"series": selector, **case})
            unused = (series for series in filter_series(case_series, None) if series not in matches)
            skipped |= {series.files[0]: f"{series} does not match series={selector!r}" for series in unused}
        else:
            skipped[case["image"]] = f"does not match series={selector!r}"
    if not matches and len(selected) < len(cases):
        available = [series for study in studies.values() for series in study]
        raise InputError(f"{min(skipped)}: no DICOM series matches series={selector!r}{format_series(available)}")
    log_skipped_files(skipped)
    return selected


def _list_case_series(case: dict) -> list[DicomSeries]:
    path: Path | None = case.get("image")
    if path is None or not (path.is_dir() or (path.is_file() and is_dicom(path))):
        return []
    series = list_dicom_series(path)
    if "series" in case:  # its label names the series
        return filter_series(series, case["series"])
    return series if "location" in case else prefer_direct_series(series, path)
