"""Read the attributes of a DICOM file that identify it and locate its frames, without its pixel data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydicom import Dataset, config, dcmread, uid
from pydicom.datadict import keyword_for_tag
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_partial
from pydicom.pixels import as_pixel_options

from monai_ext.data.readers.dicom.frames import Frame, read_frames
from monai_ext.utils.errors import InputError, reading

PRODUCT_NAME = "monai_ext"  # the Manufacturer of predictions
SEGMENTATION_CLASSES = (uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")  # pydicom 3.0 lacks label maps
MODALITY_BY_CLASS = {
    **dict.fromkeys(SEGMENTATION_CLASSES, "SEG"),
    uid.RTStructureSetStorage: "RTSTRUCT",
    uid.RTDoseStorage: "RTDOSE",
    uid.VLWholeSlideMicroscopyImageStorage: "SM",
}
LABEL_MODALITIES = ("SEG", "RTSTRUCT")
PIXEL_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)
# TotalPixelMatrixColumns, SegmentSequence and StructureSetROISequence precede sequences that are slow to parse.
STOP_TAGS = frozenset({*PIXEL_TAGS, 0x00480006, 0x00620002, 0x30060020})
UNDEFINED_LENGTH = 0xFFFFFFFF
ITEM_HEADER_BITS = 64
HEADER_CACHE_SIZE = 2**13


@dataclass(frozen=True, eq=False)
class Header:
    """The attributes of one file. A missing attribute is empty, and `error` states why the file is unreadable."""

    path: Path
    sop_class_uid: str = ""
    sop_instance_uid: str = ""
    series_uid: str = ""
    series_number: int | None = None
    description: str = ""
    modality: str = ""
    manufacturer: str = ""
    patient_id: str = ""
    study_uid: str = ""
    frame_of_reference_uid: str = ""
    image_type: tuple[str, ...] = ()
    referenced_series: tuple[str, ...] = ()
    frames: tuple[Frame, ...] = ()
    transfer_syntax: uid.UID = uid.ImplicitVRLittleEndian
    pixel_options: dict[str, Any] = field(default_factory=dict)
    pixel_offset: int = 0
    has_modality_lut: bool = False
    error: str = ""


def has_dicom_signature(path: Path) -> bool:
    """Return whether `path` has the ``DICM`` prefix, or starts like a data set that was saved without a preamble."""
    with path.open("rb") as file:
        start = file.read(1024)
    is_bare_dataset = start[:2] in (b"\x02\0", b"\x08\0") and b"1.2.840.10008." in start  # group and SOP class UID
    return start[128:132] == b"DICM" or is_bare_dataset


@contextmanager
def open_dataset(path: Path, stop_before_pixels: bool = False) -> Iterator[Dataset]:
    """Yield the data set of `path`. pydicom parses values on access, so errors in the block become `InputError` too."""
    with reading(path, "DICOM"), config.disable_value_validation():
        dataset = dcmread(path, stop_before_pixels=stop_before_pixels, force=True)
        for element in dataset.elements():  # pydicom returns the part of a value that the file has
            if isinstance(element, RawDataElement) and len(element.value or b"") < element.length < UNDEFINED_LENGTH:
                raise InputError(f"{path}: file is truncated in the attribute {element.tag}")
        dataset.file_meta.TransferSyntaxUID = _get_transfer_syntax(dataset)
        yield dataset


def read_header(path: Path) -> Header:
    """Read the header of `path`. It is cached, since a series is listed for pairing, for reading and for writing."""
    with reading(path, "DICOM"):
        status = path.stat()
    return _read_cached_header(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(HEADER_CACHE_SIZE)
def _read_cached_header(path: Path, *version: int) -> Header:
    try:
        with reading(path, "DICOM"), config.disable_value_validation():
            return _parse_header(path)
    except InputError as error:
        return Header(path, error=str(error).removeprefix(f"{path}: "))


def _parse_header(path: Path) -> Header:
    last_element: list[Any] = []

    def is_stop_tag(tag: int, vr: str | None, length: int) -> bool:
        if is_stop := int(tag) in STOP_TAGS:
            last_element[:] = tag, vr, length
        return is_stop

    with path.open("rb") as file:
        dataset = read_partial(file, is_stop_tag, force=True)
        element_offset, file_bytes = file.tell(), os.fstat(file.fileno()).st_size
    sop_class = uid.UID(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
    modality = MODALITY_BY_CLASS.get(sop_class) or get_text(dataset, "Modality")
    fields: dict[str, Any] = {"transfer_syntax": _get_transfer_syntax(dataset)}
    if last_element and last_element[0] in PIXEL_TAGS:
        tag, vr, length = last_element
        options = as_pixel_options(dataset, pixel_keyword=keyword_for_tag(tag), pixel_vr=vr)
        offset = element_offset + (12 if vr else 8)
        is_deflated = fields["transfer_syntax"] == uid.DeflatedExplicitVRLittleEndian
        available_bytes = length if is_deflated else min(length, file_bytes - offset)
        if error := check_pixel_length(options, available_bytes, length == UNDEFINED_LENGTH):
            fields["error"] = error
        else:
            fields |= {"frames": read_frames(dataset, options["number_of_frames"]), "pixel_offset": offset}
        fields |= {"pixel_options": options, "has_modality_lut": bool(dataset.get("ModalityLUTSequence"))}
    elif not sop_class or (not last_element and "Image Storage" in sop_class.name):
        fields["error"] = "file is truncated or corrupt: it has no pixel data"
    if modality in LABEL_MODALITIES:
        fields["referenced_series"] = list_referenced_series(dataset)
    number, image_type = get_text(dataset, "SeriesNumber"), dataset.get("ImageType") or ()
    references = dataset.get("ReferencedFrameOfReferenceSequence") if modality == "RTSTRUCT" else None
    return Header(
        path,
        sop_class_uid=str(sop_class),
        sop_instance_uid=get_text(dataset, "SOPInstanceUID"),
        series_uid=get_text(dataset, "SeriesInstanceUID"),
        series_number=int(number) if number.isdecimal() else None,
        description=get_text(dataset, "SeriesDescription"),
        modality=modality,
        manufacturer=get_text(dataset, "Manufacturer"),
        patient_id=get_text(dataset, "PatientID"),
        study_uid=get_text(dataset, "StudyInstanceUID"),
        frame_of_reference_uid=get_text(references[0] if references else dataset, "FrameOfReferenceUID"),
        image_type=(image_type,) if isinstance(image_type, str) else tuple(image_type),
        **fields,
    )


def check_pixel_length(options: dict[str, Any], actual: int, is_compressed: bool) -> str:
    """Return an error message if `actual` bytes cannot hold the frames that `options` declares, or else ``""``."""
    samples = 2 if options.get("photometric_interpretation") == "YBR_FULL_422" else options["samples_per_pixel"]
    frame_bits = options["rows"] * options["columns"] * samples * options["bits_allocated"]
    expected = options["number_of_frames"] * (ITEM_HEADER_BITS if is_compressed else max(frame_bits, 1)) // 8
    return f"file is truncated: expected {expected:,} bytes of pixel data, got {actual:,}" if actual < expected else ""


def _get_transfer_syntax(dataset: Dataset) -> uid.UID:
    is_implicit, is_little_endian = dataset.original_encoding
    explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
    return dataset.file_meta.get("TransferSyntaxUID") or (
        uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    )


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the attribute `keyword` as a string, which is empty if the attribute is missing."""
    value = dataset.get(keyword)
    return "" if value is None else str(value).strip()


def list_referenced_series(dataset: Dataset) -> tuple[str, ...]:
    """List the UIDs of the series on which a SEG or RTSTRUCT `dataset` was drawn."""
    items = [
        series
        for frame_of_reference in dataset.get("ReferencedFrameOfReferenceSequence") or ()
        for study in frame_of_reference.get("RTReferencedStudySequence") or ()
        for series in study.get("RTReferencedSeriesSequence") or ()
    ]
    for study in (dataset, *(dataset.get("StudiesContainingOtherReferencedInstancesSequence") or ())):
        items += study.get("ReferencedSeriesSequence") or ()
    return tuple(dict.fromkeys(filter(None, (get_text(item, "SeriesInstanceUID") for item in items))))
