"""The attributes that a DICOM-SEG and an RTSTRUCT take from their source series."""

import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, config, uid

from monai_ext import __version__
from monai_ext.data.readers.dicom.headers import PRODUCT_NAME, get_text, open_dataset
from monai_ext.data.readers.dicom.stack import Stack
from monai_ext.data.readers.dicom.volume import open_stack
from monai_ext.data.readers.volumes import LPS_TO_RAS
from monai_ext.utils.errors import InputError

SERIES_DESCRIPTION = "monai_ext prediction, research use only"
SERIES_NUMBER_OFFSET = 1000
# The standard's type 2 attributes are written even if they are empty.
REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")
MAX_NAME_BYTES = 64


def open_source_stack(image: Any, size: tuple[int, ...]) -> Stack:
    """Return the frames from which `LoadScan` read `image`, whose prediction has `size`."""
    meta = getattr(image, "meta", {})
    path = Path(meta.get("filename_or_obj", "the image"))
    if "series_uid" not in meta:
        raise InputError(f"{path}: DICOM output requires a DICOM input read by LoadScan; change output_formats")
    stack = open_stack(path, meta["series_uid"] or None)
    if stack.size != size or not np.allclose(LPS_TO_RAS @ stack.affine, np.asarray(meta["affine"]), atol=1e-3):
        raise InputError(f"{path}: DICOM output requires a prediction on the grid of the series; change output_formats")
    return stack


def build_attributes(**attributes: Any) -> Dataset:
    """Create a data set from keywords. Values are not validated, since those of the source may be nonconformant."""
    dataset = Dataset()
    with config.disable_value_validation():
        for keyword, value in attributes.items():
            setattr(dataset, keyword, value)
    return dataset


def create_derived_dataset(stack: Stack, sop_class: uid.UID, modality: str) -> Dataset:
    """Create the only instance of a new series in the study of `stack`."""
    header, now = stack.sources[0][0], datetime.now()
    with open_dataset(header.path, stop_before_pixels=True) as source:
        copied = {keyword: get_text(source, keyword) for keyword in (*REQUIRED_KEYWORDS, *OPTIONAL_KEYWORDS)}
    dataset = build_attributes(
        **{keyword: value for keyword, value in copied.items() if value or keyword in REQUIRED_KEYWORDS},
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(None),
        StudyInstanceUID=header.study_uid or uid.generate_uid(None),
        SeriesInstanceUID=uid.generate_uid(None),
        SeriesNumber=SERIES_NUMBER_OFFSET + (header.series_number or 0) % 10**9,
        SeriesDescription=SERIES_DESCRIPTION,
        SeriesDate=f"{now:%Y%m%d}",
        SeriesTime=f"{now:%H%M%S}",
        InstanceNumber=1,
        Modality=modality,
        Manufacturer=PRODUCT_NAME,
        ManufacturerModelName=PRODUCT_NAME,
        DeviceSerialNumber="0",
        SoftwareVersions=__version__,
    )
    if stack.frames[0].has_geometry:
        dataset.update(build_attributes(FrameOfReferenceUID=header.frame_of_reference_uid or uid.generate_uid(None)))
        dataset.PositionReferenceIndicator = ""
    return dataset


def create_reference(stack: Stack, index: int, with_frame: bool = True) -> Dataset:
    """Create a reference to the file of the frame `index`, with the frame's number if the file has several."""
    header, frame_index = stack.sources[index]
    reference = build_attributes(
        ReferencedSOPClassUID=header.sop_class_uid, ReferencedSOPInstanceUID=header.sop_instance_uid
    )
    if with_frame and len(header.frames) > 1:
        reference.ReferencedFrameNumber = frame_index + 1
    return reference


def list_file_references(stack: Stack) -> list[Dataset]:
    """List one reference per file of `stack`."""
    indices = {header: index for index, (header, _) in enumerate(stack.sources)}
    return [create_reference(stack, index, with_frame=False) for index in indices.values()]


def format_name(name: str) -> str:
    """Format a class name as one LO value, in which a backslash would be a separator."""
    return re.sub(r"[\\\x00-\x1f]", " ", name).encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip() or "unnamed"


def format_decimals(values: Iterable[float]) -> list[str]:
    """Format `values` within the 16 characters of a DS value."""
    return [f"{value:.10g}" for value in np.round(list(values), 9) + 0]


def save_dataset(path: Path, dataset: Dataset, transfer_syntax: uid.UID) -> None:
    """Write `dataset` with a preamble and file meta information."""
    dataset.file_meta = FileMetaDataset(build_attributes(TransferSyntaxUID=transfer_syntax))
    with config.disable_value_validation():
        dataset.save_as(path, enforce_file_format=True)
