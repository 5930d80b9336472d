"""Write a prediction as a binary DICOM-SEG that refers to its source series."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes
from pydicom import Dataset, uid
from pydicom.tag import Tag

from monai_ext.data.class_table import ClassTable
from monai_ext.data.readers.dicom.colors import convert_rgb_to_cielab
from monai_ext.data.readers.dicom.headers import PRODUCT_NAME, open_dataset
from monai_ext.data.readers.dicom.stack import Stack
from monai_ext.data.writers.dicom_common import (
    SERIES_DESCRIPTION,
    build_attributes,
    create_derived_dataset,
    create_reference,
    format_decimals,
    format_name,
    list_file_references,
    open_source_stack,
    save_dataset,
)

# Code value, coding scheme and meaning. A class name has no code, so every segment gets the generic one.
TISSUE_CODE = ("85756007", "SCT", "Tissue")
SEGMENTATION_CODE = ("113076", "DCM", "Segmentation")
SOURCE_IMAGE_CODE = ("121322", "DCM", "Source image for image processing operation")


def write_dicom_segmentation(path: Path, classes: np.ndarray, image: Any, table: ClassTable) -> None:
    """Write the (X, Y, Z) class indices of the loaded DICOM `image`: one segment per class, no empty frames."""
    stack = open_source_stack(image, classes.shape)
    slices = np.ascontiguousarray(classes.T)
    frames = sorted(
        (number, index) for index, values in enumerate(slices) for number in np.unique(values[values > 0]).tolist()
    ) or [(1, 0)]  # the standard requires a frame
    dataset = create_derived_dataset(stack, uid.SegmentationStorage, "SEG")
    with open_dataset(stack.sources[0][0].path, stop_before_pixels=True) as source:
        is_lossy = source.get("LossyImageCompression") == "01"
        for keyword in ("LossyImageCompressionRatio", "LossyImageCompressionMethod"):
            if is_lossy and source.get(keyword):
                dataset.add(source[keyword])
    series = build_attributes(
        SeriesInstanceUID=stack.sources[0][0].series_uid, ReferencedInstanceSequence=list_file_references(stack)
    )
    attributes = build_attributes(
        ImageType=["DERIVED", "PRIMARY"],
        ContentDate=dataset.SeriesDate,
        ContentTime=dataset.SeriesTime,
        ContentLabel="PREDICTION",
        ContentDescription=SERIES_DESCRIPTION,
        ContentCreatorName="",
        SegmentationType="BINARY",
        SegmentsOverlap="NO",
        SegmentSequence=_describe_segments(table),
        ReferencedSeriesSequence=[series],
        LossyImageCompression="01" if is_lossy else "00",
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        NumberOfFrames=len(frames),
        Rows=stack.size[1],
        Columns=stack.size[0],
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        PixelRepresentation=0,
    )
    dataset.update(attributes)
    _add_functional_groups(dataset, stack, frames)
    # Frames have no padding between them, and 8 frames always end at a byte boundary.
    batches = ([slices[index] == number for number, index in batch] for batch in itertools.batched(frames, 8))
    dataset.add_new("PixelData", "OB", b"".join(np.packbits(batch, bitorder="little").tobytes() for batch in batches))
    save_dataset(path, dataset, uid.ExplicitVRLittleEndian)


def _create_code_sequence(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [build_attributes(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def _describe_segments(table: ClassTable) -> list[Dataset]:
    classes = zip(table.classes, table.output_values, table.list_colors(), strict=True)
    return [
        build_attributes(
            SegmentNumber=number,  # must be consecutive
            SegmentLabel=format_name(name),
            SegmentDescription=f"Label value {value}",
            SegmentAlgorithmType="AUTOMATIC",
            SegmentAlgorithmName=PRODUCT_NAME,
            SegmentedPropertyCategoryCodeSequence=_create_code_sequence(*TISSUE_CODE),
            SegmentedPropertyTypeCodeSequence=_create_code_sequence(*TISSUE_CODE),
            RecommendedDisplayCIELabValue=convert_rgb_to_cielab(color),
        )
        for number, (name, value, color) in enumerate(classes)
        if number
    ]


def _add_functional_groups(dataset: Dataset, stack: Stack, frames: Sequence[tuple[int, int]]) -> None:
    """Describe `frames`, each a segment number and a slice index, by position if there is one and by source frame."""
    dimensions = {"ReferencedSegmentNumber": "SegmentIdentificationSequence"}
    shared, sizes = Dataset(), voxel_sizes(stack.affine)
    if has_geometry := "FrameOfReferenceUID" in dataset:
        dimensions["ImagePositionPatient"] = "PlanePositionSequence"
        orientation = format_decimals((stack.affine[:3, :2] / sizes[:2]).T.ravel())
        shared.PlaneOrientationSequence = [build_attributes(ImageOrientationPatient=orientation)]
        column_mm, row_mm, slice_mm = format_decimals(sizes)
        shared.PixelMeasuresSequence = [
            build_attributes(PixelSpacing=[row_mm, column_mm], SliceThickness=slice_mm, SpacingBetweenSlices=slice_mm)
        ]
    else:
        dataset.PatientOrientation = ""
        if stack.size[2] > 1:
            dimensions["FrameLabel"] = "FrameContentSequence"
    dataset.SharedFunctionalGroupsSequence = [shared]
    organization = build_attributes(DimensionOrganizationUID=uid.generate_uid(None))
    dataset.DimensionOrganizationSequence = [organization]
    dataset.DimensionIndexSequence = [
        build_attributes(
            DimensionOrganizationUID=organization.DimensionOrganizationUID,
            DimensionIndexPointer=Tag(keyword),
            FunctionalGroupPointer=Tag(group),
        )
        for keyword, group in dimensions.items()
    ]
    ranks = {index: rank for rank, index in enumerate(sorted({index for _, index in frames}), 1)}
    nearest_frames = stack.find_nearest_frames()
    derivations = {index: _describe_derivation(stack, nearest_frames[index]) for index in ranks}
    dataset.PerFrameFunctionalGroupsSequence = []
    for number, index in frames:
        content = build_attributes(DimensionIndexValues=[number, ranks[index]][: len(dimensions)])
        groups = build_attributes(
            DerivationImageSequence=[derivations[index]],
            FrameContentSequence=[content],
            SegmentIdentificationSequence=[build_attributes(ReferencedSegmentNumber=number)],
        )
        if has_geometry:
            position = format_decimals(stack.affine[:3] @ [0, 0, index, 1])
            groups.PlanePositionSequence = [build_attributes(ImagePositionPatient=position)]
        elif "FrameLabel" in dimensions:
            content.FrameLabel = f"Frame {index + 1}"
        dataset.PerFrameFunctionalGroupsSequence.append(groups)


def _describe_derivation(stack: Stack, index: int) -> Dataset:
    source = create_reference(stack, index)
    source.SpatialLocationsPreserved = "NO" if stack.is_resampled else "YES"
    source.PurposeOfReferenceCodeSequence = _create_code_sequence(*SOURCE_IMAGE_CODE)
    return build_attributes(
        SourceImageSequence=[source], DerivationCodeSequence=_create_code_sequence(*SEGMENTATION_CODE)
    )
