"""Write a prediction as an RTSTRUCT that refers to its source series."""

from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from scipy import ndimage

from monai_ext.data.class_table import ClassTable
from monai_ext.data.readers.dicom.headers import PRODUCT_NAME
from monai_ext.data.readers.dicom.stack import Stack
from monai_ext.data.writers.dicom_common import (
    build_attributes,
    create_derived_dataset,
    create_reference,
    format_name,
    list_file_references,
    open_source_stack,
    save_dataset,
)
from monai_ext.utils.errors import InputError

STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, which planning systems expect
# Contours run this many pixels inside the pixel edges, so that readers which round vertices get the same mask.
INSET = 0.02


def write_structure_set(path: Path, classes: np.ndarray, image: Any, table: ClassTable) -> None:
    """Write the (X, Y, Z) class indices of the loaded DICOM `image` with one ROI per predicted class."""
    stack = open_source_stack(image, classes.shape)
    header = stack.sources[0][0]
    if not stack.frames[0].has_geometry:
        raise InputError(f"{header.path}: has no ImagePositionPatient, which RTSTRUCT requires; change output_formats")
    dataset = create_derived_dataset(stack, uid.RTStructureSetStorage, "RTSTRUCT")
    series = build_attributes(SeriesInstanceUID=header.series_uid, ContourImageSequence=list_file_references(stack))
    study = build_attributes(
        ReferencedSOPClassUID=STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame_of_reference = build_attributes(
        FrameOfReferenceUID=dataset.FrameOfReferenceUID, RTReferencedStudySequence=[study]
    )
    contours, colors = _create_contours(classes, stack), table.list_colors()
    # Some readers fail on an ROI without contours, but the standard requires at least one ROI.
    numbers = sorted(contours) or range(1, len(table.classes))
    attributes = build_attributes(
        OperatorsName="",
        StructureSetLabel="PREDICTION",
        StructureSetDate=dataset.SeriesDate,
        StructureSetTime=dataset.SeriesTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[frame_of_reference],
        StructureSetROISequence=[
            build_attributes(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
                ROIName=format_name(table.classes[number]),
                ROIGenerationAlgorithm="AUTOMATIC",
                ROIGenerationDescription=PRODUCT_NAME,
            )
            for number in numbers
        ],
        ROIContourSequence=[
            build_attributes(
                ReferencedROINumber=number,
                ROIDisplayColor=list(map(int, colors[number])),
                **({"ContourSequence": contours[number]} if contours else {}),
            )
            for number in numbers
        ],
        RTROIObservationsSequence=[
            build_attributes(
                ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter=""
            )
            for number in numbers
        ],
    )
    dataset.update(attributes)
    save_dataset(path, dataset, uid.ImplicitVRLittleEndian)  # explicit VR limits ContourData to 64 KiB


def _create_contours(classes: np.ndarray, stack: Stack) -> dict[int, list[Dataset]]:
    """Create the ContourSequence of each nonempty class, in the planes of the source frames."""
    contours: dict[int, list[Dataset]] = {}
    for frame_index, position in enumerate(stack.origins[:, 2]):
        values = np.ascontiguousarray(classes[..., int(position + 0.5)])
        for number, box in enumerate(ndimage.find_objects(values), 1):
            for polygon in trace_polygons(values[box] == number) if box else ():
                indices = np.column_stack([polygon + [bounds.start for bounds in box], np.full(len(polygon), position)])
                contour = build_attributes(
                    ContourImageSequence=[create_reference(stack, frame_index)],
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(polygon),
                )
                _add_contour_data(contour, apply_affine(stack.affine, indices))
                contours.setdefault(number, []).append(contour)
    return contours


def _add_contour_data(contour: Dataset, points: np.ndarray) -> None:
    """Add ContourData as bytes that pydicom writes unchanged; otherwise it creates an object per number."""
    encoded, tag = "\\".join(map(str, points.round(4).ravel().tolist())).encode(), Tag("ContourData")
    encoded += b" " * (len(encoded) % 2)
    contour[tag] = RawDataElement(tag, "DS", len(encoded), encoded, 0, True, True)
    contour.set_original_encoding(True, True, contour._character_set)


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Trace the pixel edges of a 2D `mask` as simple (N, 2) polygons in index coordinates.

    Each hole is joined to the exterior by a slit, the standard's keyhole, because some readers fill inner contours.
    """
    padded = np.pad(mask, 1)
    # Pixels have even indices, and the cells between them are pixel edges and corners, 2 * INSET wide.
    doubled = padded.repeat(2, axis=0).repeat(2, axis=1)
    cells = doubled[:-1] & doubled[1:]
    cells = cells[:, :-1] & cells[:, 1:]
    background, _ = ndimage.label(~padded, np.ones((3, 3)))
    for label, box in enumerate(ndimage.find_objects(background)[1:], 2):  # the label 1 is the exterior
        # The slit runs up from the corner of the hole's first pixel to a higher hole or the exterior.
        row = 2 * box[0].start - 1
        column = 2 * (box[1].start + int(np.argmax(background[box[0].start, box[1]] == label))) - 1
        cells[np.flatnonzero(~cells[:row, column])[-1] : row, column] = False
    vertices = np.argwhere(np.diff(np.diff(cells, axis=0), axis=1))
    coordinates = vertices // 2 - 0.5 + np.where(vertices % 2, INSET, -INSET)
    return [coordinates[cycle] for cycle in _link_vertices(vertices)]


def _link_vertices(vertices: np.ndarray) -> list[list[int]]:
    """Return the cycles of rectilinear polygons that do not touch, given their `vertices` in row-major order.

    Along any row or column, the first vertex is joined to the second, the third to the fourth, and so on.
    """
    by_column = np.lexsort(vertices.T)
    column_partners = by_column[np.argsort(by_column) ^ 1].tolist()
    cycles, is_linked = [], [False] * len(vertices)
    for index in range(len(vertices)):
        cycle = []
        while not is_linked[index]:
            is_linked[index] = is_linked[index ^ 1] = True
            cycle += [index, index ^ 1]
            index = column_partners[index ^ 1]
        if cycle:
            cycles.append(cycle)
    return cycles
