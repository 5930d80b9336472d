"""Choose the scans among the series of an export, as the ``series`` setting requests."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_ext.data.readers.dicom.series import DicomSeries, group_dicom_series, list_dicom_series
from monai_ext.utils.errors import InputError

SeriesSelector = str | int | None

SCAN_CONTENTS = ("volume", "images", "invalid")
MAX_LISTED_SERIES = 20


def filter_series(series: Sequence[DicomSeries], selector: SeriesSelector) -> list[DicomSeries]:
    """Return the scans among `series` that match `selector`. None matches all but localizers and the like.

    A selector is a SeriesNumber, a SeriesInstanceUID, a modality or a description, in any letter case. If no
    description equals it, it may be part of one. Invalid series are included, so that none is skipped silently.
    """
    scans = [item for item in series if item.content in SCAN_CONTENTS]
    if selector is None:
        return scans
    text = str(selector).strip().casefold()
    for candidates in (scans, [item for item in series if item.content == "other" and item.headers[0].frames]):
        if text.isdecimal():
            matches = [item for item in candidates if item.number == int(text)]
        else:
            matches = [item for item in candidates if text in (item.uid, item.description.casefold())]
        if matches:
            return matches
    by_modality = [item for item in scans if text == item.modality.casefold()]
    return by_modality or [item for item in scans if text in item.description.casefold() and not text.isdecimal()]


def select_series(directory: Path, selector: SeriesSelector = None) -> DicomSeries:
    """Return the only scan under `directory` that matches `selector`, or raise an `InputError` that lists them."""
    if not (series := list_dicom_series(directory)):
        raise InputError(f"{directory}: contains no DICOM series")
    scans = filter_series(series, selector)
    scans = [item for item in scans if not _is_unassigned(item)] or scans
    scans = [item for item in scans if item.content != "images"] or scans
    scans = prefer_direct_series(scans, directory)
    if len(scans) == 1:
        return scans[0]
    condition = "" if selector is None else f" matching series={selector!r}"
    advice = "; set series to the number, description or UID of one" if scans or condition else ""
    raise InputError(
        f"{directory}: expected 1 DICOM series with a scan{condition}, got {len(scans)}{advice}"
        + format_series(scans or series)
    )


def prefer_direct_series(series: list[DicomSeries], directory: Path) -> list[DicomSeries]:
    """Drop the `series` in subdirectories if `directory` has one itself, because they are separate cases."""
    return [item for item in series if directory in (item.path, item.files[0].parent)] or series


def format_series(series: Sequence[DicomSeries]) -> str:
    """Format `series` as indented lines for an error message."""
    lines = [f"{item}, UID {item.uid}" for item in series[:MAX_LISTED_SERIES]]
    if len(series) > MAX_LISTED_SERIES:
        lines.append(f"and {len(series) - MAX_LISTED_SERIES} more")
    return "".join(f"\n  {line}" for line in lines)


def _is_unassigned(series: DicomSeries) -> bool:
    """Return whether `series` consists of corrupt files whose series is unknown. They invalidate their neighbors."""
    return not series.uid and bool(series.headers[0].error)


def find_dicom_paths(files: Iterable[Path], skipped: dict[Path, str] | None = None) -> list[Path]:
    """Return the paths that `read_scan` or `read_mask` can be given for the DICOM `files`.

    A series of slices is represented by its directory, and any other image, SEG or RTSTRUCT by its file. `skipped`
    receives the first file of each other series, with the reason.
    """
    paths: set[Path] = set()
    for series in group_dicom_series(files):
        if series.content in ("volume", "invalid") and not _is_unassigned(series):
            paths.add(series.path)
        elif series.content not in ("other", "slide"):
            paths.update(series.files)
        elif skipped is not None:
            skipped[series.files[0]] = f"is no DICOM scan ({series.reason.partition(':')[0]})"
    return sorted(paths)
