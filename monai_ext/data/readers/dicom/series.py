"""Group the DICOM files of an export into series, and select one of them."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonpath
from pathlib import Path
from typing import Literal

from pydicom import uid

from monai_ext.data.readers.dicom.headers import LABEL_MODALITIES, Header, has_dicom_signature, read_header
from monai_ext.data.readers.dicom.stack import StackError, build_stack
from monai_ext.utils.errors import reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import visible_files

__all__ = ["DicomSeries", "list_dicom_series"]

Content = Literal["volume", "images", "labels", "slide", "other", "invalid"]

SCREEN_CAPTURE_TYPES = {"SCREEN SAVE", "SCREEN_SAVE", "SCREENSHOT", "DOSE_INFO", "CT_SOM5 PROT", "EXAM PROTOCOL"}
TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")
MR_LOCALIZER = re.compile(r"(?i)locali[sz]er|scout|^survey")  # MR scanners rarely set the ImageType LOCALIZER


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """The files of one series. A localizer or screen capture within a series is listed as a series of its own.

    Attributes:
        uid: the SeriesInstanceUID.
        number: the SeriesNumber, or None.
        description: the SeriesDescription. Like the other strings, it is empty if the attribute is missing.
        modality: the Modality, such as CT, MR, SEG or RTSTRUCT.
        patient_id: the PatientID.
        study_uid: the StudyInstanceUID.
        frame_of_reference_uid: the FrameOfReferenceUID.
        files: the files, sorted by name and without identical copies.
        referenced_series: the UIDs of the series on which a SEG or RTSTRUCT was drawn.
        content: ``volume``; ``images`` if each file is a 2D image, a cine loop or a volume of its own; ``labels`` for
            one SEG or RTSTRUCT file; ``slide``; ``other`` for reports, localizers, plans and doses; or ``invalid``
            for slices that do not form a volume.
        reason: why the series is not a volume; empty for a volume.
    """

    uid: str
    number: int | None
    description: str
    modality: str
    patient_id: str
    study_uid: str
    frame_of_reference_uid: str
    files: tuple[Path, ...]
    referenced_series: tuple[str, ...]
    content: Content
    reason: str
    headers: tuple[Header, ...] = field(repr=False)

    @property
    def path(self) -> Path:
        """The only file of the series, or the deepest directory that contains all its files."""
        return Path(commonpath(self.files))

    def __str__(self) -> str:
        name = self.uid if self.number is None else self.number
        parts = [f"series {name}", self.modality, self.description and repr(self.description)]
        count = f"{len(self.files)} file{'s' * (len(self.files) > 1)}"
        return f"{' '.join(filter(None, parts))} ({count}{': ' * bool(self.reason)}{self.reason})"


def list_dicom_series(directory: StrPath) -> list[DicomSeries]:
    """List the series under `directory` and its subdirectories, or that of one file, without reading pixel data.

    Files are recognized by their content or the extension ``.dcm``. A DICOMDIR is not needed, and is ignored.
    """
    path = Path(directory)
    with reading(path, "DICOM"):
        files = visible_files(path) if path.is_dir() else [path]
        return group_dicom_series(file for file in files if file.suffix.lower() == ".dcm" or has_dicom_signature(file))


def group_dicom_series(files: Iterable[Path]) -> list[DicomSeries]:
    """Group the DICOM `files` into series, sorted by their first file."""
    groups: dict[tuple, list[Header]] = defaultdict(list)
    unassigned: dict[Path, Header] = {}
    for header in map(read_header, sorted(files)):
        if header.sop_class_uid == uid.MediaStorageDirectoryStorage:
            continue
        if header.error and not header.series_uid:
            unassigned.setdefault(header.path.parent, header)
        content, reason = _classify_file(header)
        single_file = header.path if content == "labels" else None
        groups[header.path.parent, header.patient_id, header.series_uid, content, reason, single_file].append(header)
    parts: dict[tuple, list[DicomSeries]] = defaultdict(list)
    for (parent, *key), headers in groups.items():
        parts[tuple(key)].append(_build_series(_drop_copies(headers), unassigned.get(parent)))
    series = [merged for same_uid in parts.values() for merged in _merge_directories(same_uid)]
    return sorted(_mark_accessory_images(series), key=lambda item: item.files[0])


def _classify_file(header: Header) -> tuple[Content, str]:
    """Classify a file that cannot be a slice. For the others, the series decides."""
    if header.modality in LABEL_MODALITIES:
        return "labels", f"{header.modality} holds labels, not an image"
    if header.modality == "SM":
        return "slide", "whole-slide image"
    if header.modality == "RTDOSE" or not (header.frames or header.error):
        return "other", uid.UID(header.sop_class_uid).name.removesuffix(" Storage")
    if "LOCALIZER" in header.image_type or (header.modality == "MR" and MR_LOCALIZER.search(header.description)):
        return "other", "localizer"
    if SCREEN_CAPTURE_TYPES.intersection(header.image_type):
        return "other", "screen capture"
    is_capture = header.sop_class_uid == uid.SecondaryCaptureImageStorage and header.frames
    return ("images", "2D images without positions") if is_capture and not header.frames[0].position else ("volume", "")


def _drop_copies(headers: list[Header]) -> list[Header]:
    """Drop files that were exported twice. Anonymizers may give different images one UID, so bytes are compared."""
    originals: dict[tuple, Header] = {}
    unique_headers = []
    for header in headers:
        original = originals.setdefault((header.sop_instance_uid, header.frames[:1]), header)
        if original is header or not filecmp.cmp(original.path, header.path, shallow=False):
            unique_headers.append(header)
    return unique_headers


def _build_series(headers: Sequence[Header], unassigned: Header | None = None) -> DicomSeries:
    """Build a series. `unassigned` is a corrupt file of an unknown series, which may be its first or last slice."""
    first = headers[0]
    content, reason = _classify_file(first)
    if content == "volume":
        content, reason = _classify_images(headers)
    if content in ("volume", "invalid") and unassigned and len(headers) > 1:
        content, reason = "invalid", f"{unassigned.path.name}: {unassigned.error}"
    return DicomSeries(
        first.series_uid,
        first.series_number,
        first.description,
        first.modality,
        first.patient_id,
        first.study_uid,
        first.frame_of_reference_uid,
        tuple(header.path for header in headers),
        first.referenced_series,
        content,
        reason,
        tuple(headers),
    )


def _classify_images(headers: Sequence[Header]) -> tuple[Content, str]:
    if corrupt := next((header for header in headers if header.error), None):
        return "invalid", f"{corrupt.path.name}: {corrupt.error}"
    frames = [frame for header in headers for frame in header.frames]
    if len(frames) == 1:
        return "images", "single 2D image"
    if not any(frame.has_geometry for frame in frames):
        if len(frames) > len(headers):
            return "images", "cine loop: its frames have no positions"
        if headers[0].modality not in TOMOGRAPHIC_MODALITIES:
            return "images", "2D images without positions"
    try:
        build_stack(headers)
    except StackError as error:
        if len(headers) > 1 and all(_classify_images([header])[0] == "volume" for header in headers):
            return "images", "each file is a volume"
        return "invalid", str(error)
    return "volume", ""


def _merge_directories(parts: list[DicomSeries]) -> list[DicomSeries]:
    """Join the parts of a series that an export has split across directories.

    Parts with the same positions stay separate: they are copies, masks, or cases with one placeholder UID.
    """
    headers = [header for part in parts for header in part.headers]
    if len(parts) == 1 or not parts[0].uid:
        return parts
    frames = [frame for header in headers for frame in header.frames]
    if not all(frame.has_geometry for frame in frames) or len({frame.position for frame in frames}) < len(frames):
        return parts
    merged = _build_series(sorted(headers, key=lambda header: header.path))
    return [merged] if merged.content == "volume" else parts


def _mark_accessory_images(series: list[DicomSeries]) -> list[DicomSeries]:
    """Reclassify the non-volume images that accompany a CT, MR or PET volume of the same study as ``other``."""

    def get_study(item: DicomSeries) -> tuple:
        return item.patient_id, item.study_uid or item.files[0].parent

    studies = {get_study(item) for item in series if item.content == "volume"}
    return [
        replace(item, content="other") if get_study(item) in studies and _is_accessory(item) else item
        for item in series
    ]


def _is_accessory(series: DicomSeries) -> bool:
    """Return whether `series` is a dose report, bolus tracking (one position), or a scout or rotating projection."""
    is_capture = series.headers[0].sop_class_uid == uid.SecondaryCaptureImageStorage
    if series.content not in ("images", "invalid") or not (is_capture or series.modality in TOMOGRAPHIC_MODALITIES):
        return False
    frames = [frame for header in series.headers for frame in header.frames]
    orientations = {tuple(round(cosine, 2) for cosine in frame.orientation) for frame in frames}
    return len({frame.position for frame in frames}) == 1 or len(orientations) >= 3
