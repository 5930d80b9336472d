"""Write small DICOM files. Arrays are (slices, rows, columns)."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

VOXELS = np.random.default_rng(0).integers(100, 30000, (6, 9, 11)).astype(np.int16)
AXIAL = (1, 0, 0, 0, 1, 0)
OBLIQUE = (0.8, 0.6, 0, -0.48, 0.64, 0.6)
PIXEL_SPACING = (0.7, 0.8)
SLICE_SPACING = 2.5


def build_item(**attributes):
    item = Dataset()
    item.update({keyword: list(value) if type(value) is tuple else value for keyword, value in attributes.items()})
    return item


def compute_position(index, orientation=AXIAL, shear=0.0):
    """Return the position of a slice that is shifted by `shear` rows per slice."""
    normal, row_step = np.cross(orientation[:3], orientation[3:]), PIXEL_SPACING[0] * np.array(orientation[3:])
    return ([-4, 7, 30] + index * (SLICE_SPACING * normal + shear * row_step)).round(5).tolist()


def write_file(path, pixels=None, syntax=uid.ExplicitVRLittleEndian, **attributes):
    """Write one instance. An attribute of None is omitted."""
    defaults = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "Modality": "CT",
        "PatientID": "P1",
        "StudyInstanceUID": "2.25.100",
        "SeriesInstanceUID": "2.25.1",
        "SeriesNumber": 1,
    }
    if pixels is not None:
        bits = 8 * pixels.itemsize
        defaults |= {"Rows": pixels.shape[-2], "Columns": pixels.shape[-1], "PixelData": pixels.tobytes()}
        defaults |= {"BitsAllocated": bits, "BitsStored": bits, "HighBit": bits - 1, "SamplesPerPixel": 1}
        defaults |= {"PixelRepresentation": int(pixels.dtype.kind == "i"), "PhotometricInterpretation": "MONOCHROME2"}
        defaults |= {"NumberOfFrames": len(pixels)} if pixels.ndim == 3 else {}
    dataset = build_item(**{key: value for key, value in (defaults | attributes).items() if value is not None})
    dataset.file_meta = FileMetaDataset(build_item(TransferSyntaxUID=syntax))
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(directory, voxels=VOXELS, orientation=AXIAL, shear=0.0, per_slice=None, prefix="IM", **attributes):
    """Write one file per slice, without extension and named in reverse order. `per_slice` has a list per attribute."""
    for index, pixels in enumerate(voxels):
        geometry = {
            "ImagePositionPatient": compute_position(index, orientation, shear),
            "ImageOrientationPatient": orientation,
            "PixelSpacing": PIXEL_SPACING,
            "SliceThickness": SLICE_SPACING,
            "FrameOfReferenceUID": "2.25.200",
        }
        overrides = {keyword: values[index] for keyword, values in (per_slice or {}).items()}
        write_file(directory / f"{prefix}{len(voxels) - index:03}", pixels, **geometry | attributes | overrides)
    return directory


def build_functional_groups(indices, orientation=AXIAL, spacing=PIXEL_SPACING, thickness=SLICE_SPACING, **per_frame):
    shared = build_item(
        PixelMeasuresSequence=[build_item(PixelSpacing=spacing, SliceThickness=thickness)],
        PlaneOrientationSequence=[build_item(ImageOrientationPatient=orientation)],
    )
    frames = [
        build_item(
            PlanePositionSequence=[build_item(ImagePositionPatient=compute_position(index, orientation))],
            **{keyword: [items[frame]] for keyword, items in per_frame.items()},
        )
        for frame, index in enumerate(indices)
    ]
    return {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}


def write_enhanced(path, voxels=VOXELS, order=(0, 2, 4, 1, 3, 5), slopes=(1,) * 6, **attributes):
    """Write the slices `order` of `voxels` as one enhanced MR file, whose SliceThickness is not its spacing."""
    rescaling = [build_item(RescaleSlope=slopes[index], RescaleIntercept=0) for index in order]
    groups = build_functional_groups(order, thickness=4, PixelValueTransformationSequence=rescaling)
    defaults = {"SOPClassUID": uid.EnhancedMRImageStorage, "Modality": "MR", "FrameOfReferenceUID": "2.25.200"}
    return write_file(path, voxels[list(order)], **defaults | groups | attributes)


def write_radiograph(path, pixels=VOXELS[0], **attributes):
    defaults = {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    return write_file(path, pixels, **defaults | {"ImagerPixelSpacing": (0.2, 0.3)} | attributes)


def write_cine_loop(path, frames=VOXELS):
    attributes = {"Modality": "US", "FrameTime": 33, "PixelSpacing": (0.2, 0.2), "SpacingBetweenSlices": 1}
    return write_file(path, frames.astype(np.uint8), SOPClassUID=uid.UltrasoundMultiFrameImageStorage, **attributes)


def write_segmentation(path, frames, indices, geometry=None, **attributes):
    """Write boolean `frames` at the slice `indices` as the segment ``lesion``."""
    numbers = [build_item(ReferencedSegmentNumber=1)] * len(frames)
    defaults = {
        "SOPClassUID": uid.SegmentationStorage,
        "Modality": "SEG",
        "SeriesInstanceUID": "2.25.2",
        "SegmentationType": "BINARY",
        "SegmentSequence": [build_item(SegmentNumber=1, SegmentLabel="lesion")],
        "PixelData": np.packbits(frames, bitorder="little").tobytes(),
        **{"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0},
        **build_functional_groups(indices, **geometry or {}, SegmentIdentificationSequence=numbers),
    }
    return write_file(path, frames, **defaults | attributes)


def write_structure_set(path, rois, orientation=AXIAL, **attributes):
    """Write `rois`, which maps names to lists of a slice index and (column, row) vertices. One vertex is a POINT."""
    steps = np.reshape(orientation, (2, 3)) * np.array(PIXEL_SPACING)[::-1, None]

    def build_contour(index, vertices):
        points = np.array(vertices) @ steps + compute_position(index, orientation)
        geometric_type = "POINT" if len(points) == 1 else "CLOSED_PLANAR"
        return build_item(ContourGeometricType=geometric_type, ContourData=points.round(2).ravel().tolist())

    defaults = {
        "SOPClassUID": uid.RTStructureSetStorage,
        "Modality": "RTSTRUCT",
        "SeriesInstanceUID": "2.25.3",
        "StructureSetROISequence": [build_item(ROINumber=number, ROIName=name) for number, name in enumerate(rois, 4)],
        "ROIContourSequence": [
            build_item(
                ReferencedROINumber=number,
                ROIDisplayColor=(255, 0, number),
                ContourSequence=[build_contour(*contour) for contour in contours],
            )
            for number, contours in enumerate(rois.values(), 4)
        ],
    }
    return write_file(path, None, uid.ImplicitVRLittleEndian, **defaults | attributes)
