import nibabel
import numpy as np
import pydicom
import pytest
import shapely
import torch
from monai.transforms import Orientation

from monai_ext.data import InputError, SegmentationWriter, read_cases, read_mask, read_scan
from monai_ext.data.readers.dicom.labels import read_dicom_segments
from monai_ext.data.writers.dicom_structure_set import trace_polygons
from monai_ext.phantoms import lesion_phantom
from monai_ext.transforms import LoadScan, LoadScand, LoadScanMaskd
from monai_ext.visualize import NeedleWriter
from tests.data.dicom_files import (
    OBLIQUE,
    VOXELS,
    write_cine_loop,
    write_enhanced,
    write_radiograph,
    write_segmentation,
    write_series,
)

NAMES = ["Läsion", "absent", "vessel"]
COLORS = [(221, 130, 101), (0, 0, 255), (12, 200, 90)]
PLAN = {"classes": ["background", *NAMES], "label_values": [17, 20, 53], "label_colors": [None, *COLORS]}
PATIENT = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Jörg"}
SOURCES = {
    "oblique": lambda path: write_series(path, orientation=OBLIQUE, **PATIENT),
    "tilted": lambda path: write_series(path, shear=0.7),
    "enhanced": write_enhanced,
    "slice": lambda path: write_series(path, VOXELS[:1]) / "IM001",
    "radiograph": write_radiograph,
    "cine": write_cine_loop,
}
WITHOUT_POSITION = ("radiograph", "cine")


def write_prediction(source, output_dir, formats=None, is_empty=False):
    """Write a random prediction with holes and an empty slice. Return the class indices of its NIfTI file."""
    image = LoadScan()(source)
    classes = np.random.default_rng(0).choice([0, 1, 3], image.shape[1:], p=[0.15, 0.7, 0.15]).astype(np.uint8)
    classes[..., 2:3] = 0
    writer = SegmentationWriter(output_dir, plan=PLAN, formats=formats)
    writer({"name": "a", "image": image, "pred": torch.from_numpy(classes * (not is_empty))[None]})
    assert sorted(output_dir.iterdir()) == sorted(writer.outputs({"name": "a", "image": source}))
    return np.searchsorted([0, 17, 20, 53], nibabel.load(output_dir / "a_pred.nii.gz").get_fdata())


@pytest.mark.parametrize("name", SOURCES)
def test_outputs_equal_the_nifti_and_refer_to_the_source(tmp_path, name):
    source, has_position = SOURCES[name](tmp_path / "source"), name not in WITHOUT_POSITION
    expected = write_prediction(source, tmp_path / "out", ["dicom_seg", "rtstruct"] if has_position else None)
    scan = read_scan(source)
    instances = {pydicom.dcmread(path).SOPInstanceUID for path in (source.iterdir() if source.is_dir() else [source])}
    for path in [tmp_path / "out" / f"a_pred.{suffix}.dcm" for suffix in ("seg", "rtstruct")[: 1 + has_position]]:
        np.testing.assert_array_equal(read_mask(path, scan), expected)
        segments = {segment.name: segment.color for segment in read_dicom_segments(path, scan) if segment.mask.size}
        assert segments == {"Läsion": COLORS[0], "vessel": COLORS[2]}
        dataset = pydicom.dcmread(path)
        references = {element.value for element in dataset.iterall() if element.keyword == "ReferencedSOPInstanceUID"}
        assert references - {"2.25.100"} == instances
        assert (dataset.PatientID, dataset.StudyInstanceUID) == ("P1", "2.25.100")
        assert dataset.PatientName == (PATIENT["PatientName"] if name == "oblique" else "")


def test_outputs_of_a_series_with_varying_slice_thickness(tmp_path):
    positions = [(0, 0, z) for z in (0, 2, 4, 8, 14, 20)]
    source = write_series(
        tmp_path / "source", per_slice={"ImagePositionPatient": positions, "SliceThickness": [2] * 3 + [6] * 3}
    )
    expected, scan = write_prediction(source, tmp_path / "out", ["dicom_seg", "rtstruct"]), read_scan(source)
    slice_mm = scan.affine[2, 2]
    np.testing.assert_array_equal(read_mask(tmp_path / "out" / "a_pred.seg.dcm", scan), expected)
    # Each slice gets the contours of the nearest source image, which has those of its nearest slice.
    source_indices = np.array(positions)[:, 2] / slice_mm
    nearest = source_indices[np.abs(np.arange(expected.shape[2])[:, None] - source_indices).argmin(axis=1)]
    actual = read_mask(tmp_path / "out" / "a_pred.rtstruct.dcm", scan)
    np.testing.assert_array_equal(actual, expected[..., nearest.round().astype(int)])
    assert slice_mm == 2


def test_reoriented_prediction_is_rejected(tmp_path):
    image = Orientation("RAS", labels=None)(LoadScan()(write_series(tmp_path / "source")))
    with pytest.raises(InputError, match="requires a prediction on the grid of the series"):
        SegmentationWriter(tmp_path, plan=PLAN)({"name": "a", "image": image, "pred": image > 0})


def test_export_with_a_prediction_is_a_labeled_case(tmp_path):
    source = write_series(tmp_path / "data" / "source", shear=0.7)
    expected = write_prediction(source, tmp_path / "data" / "out")
    (tmp_path / "data" / "out" / "a_pred.nii.gz").unlink()
    write_series(source, prefix="B", SeriesInstanceUID="2.25.9")
    (case,) = read_cases(tmp_path / "data")
    item = LoadScanMaskd("label", plan=PLAN)(LoadScand("image")(case))
    np.testing.assert_array_equal(item["label"][0], expected)


def test_needle_writer_adds_a_segmentation(tmp_path):
    image = LoadScan()(source := write_series(tmp_path / "source"))
    detections = {"needles": [None], "all_needles": [[]], "confidences": [0.0], "others": [0], "probabilities": image}
    writer = NeedleWriter(tmp_path / "out")
    writer({"name": "a", "image": image, "pred": image > 20000, **detections})
    assert sorted((tmp_path / "out").iterdir()) == sorted(writer.outputs({"name": "a", "image": source}))
    np.testing.assert_array_equal(read_mask(tmp_path / "out" / "a_pred.seg.dcm", read_scan(source)).T, VOXELS > 20000)


def test_empty_prediction_has_all_segments(tmp_path):
    write_prediction(write_series(tmp_path / "source"), tmp_path / "out", ["dicom_seg", "rtstruct"], is_empty=True)
    for suffix in ("seg", "rtstruct"):
        segments = read_dicom_segments(tmp_path / "out" / f"a_pred.{suffix}.dcm", read_scan(tmp_path / "source"))
        assert [(segment.name, segment.mask.size) for segment in segments] == [(name, 0) for name in NAMES]


def test_dicom_output_requires_a_suitable_input(tmp_path):
    with pytest.raises(InputError, match=r"a.dcm: has no ImagePositionPatient"):
        write_prediction(write_radiograph(tmp_path / "a.dcm"), tmp_path / "out", "rtstruct")
    nibabel.Nifti1Image(VOXELS, np.eye(4)).to_filename(tmp_path / "a.nii")
    with pytest.raises(InputError, match=r"a.nii: DICOM output requires a DICOM input"):
        write_prediction(tmp_path / "a.nii", tmp_path / "out", "dicom_seg")


@pytest.mark.parametrize("density", [0.4, 0.7, 0.9])
def test_polygons_are_simple_and_their_union_is_the_mask(density):
    mask = np.random.default_rng(0).random((24, 20)) < density
    polygons = [shapely.Polygon(points) for points in trace_polygons(mask)]
    assert all(polygon.is_valid for polygon in polygons)
    np.testing.assert_array_equal(
        sum(shapely.contains_xy(polygon, *np.indices(mask.shape)) for polygon in polygons), mask
    )
    assert sum(polygon.area for polygon in polygons) == pytest.approx(mask.sum(), rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("is_empty", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_highdicom_reads_the_segmentation(peer_libraries, tmp_path, name, is_empty):
    import highdicom

    source = SOURCES[name](tmp_path / "source")
    expected = write_prediction(source, tmp_path / "out", is_empty=is_empty)
    segmentation = highdicom.seg.segread(tmp_path / "out" / "a_pred.seg.dcm")
    descriptions = [segmentation.get_segment_description(number) for number in (1, 2, 3)]
    assert [item.segment_label for item in descriptions] == NAMES
    colors = [highdicom.color.CIELabColor.from_dicom_value(item.RecommendedDisplayCIELabValue) for item in descriptions]
    assert [color.to_rgb() for color in colors] == COLORS
    options = {"combine_segments": True, "assert_missing_frames_are_empty": True}
    if name == "cine":
        actual = segmentation.get_pixels_by_source_frame(
            pydicom.dcmread(source).SOPInstanceUID, range(1, 7), **options
        ).T
    elif name == "radiograph":
        actual = segmentation.get_pixels_by_source_instance([pydicom.dcmread(source).SOPInstanceUID], **options).T
    else:
        affine = np.diag([-1, -1, 1, 1]) @ nibabel.load(tmp_path / "out" / "a_pred.nii.gz").affine
        geometry = highdicom.VolumeGeometry(affine, expected.shape, "PATIENT")
        actual = segmentation.get_volume(combine_segments=True).match_geometry(geometry, tol=1e-4).array
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_rt_utils_reads_the_structure_set(peer_libraries, tmp_path):
    from rt_utils import RTStructBuilder

    # rt-utils swaps rows and columns in both the image size and the pixel spacing.
    source = write_series(tmp_path / "source", np.zeros((4, 30, 30), np.int16), OBLIQUE, PixelSpacing=(0.7, 0.7))
    expected = write_prediction(source, tmp_path / "out", "rtstruct")
    structures = RTStructBuilder.create_from(str(source), str(tmp_path / "out" / "a_pred.rtstruct.dcm"))
    assert structures.get_roi_names() == ["Läsion", "vessel"]
    for number, name in ((1, "Läsion"), (3, "vessel")):
        np.testing.assert_array_equal(structures.get_roi_mask_by_name(name).swapaxes(0, 1), expected == number)


def test_command_segments_the_selected_series(command, trained_run, tmp_path):
    image = np.stack([lesion_phantom()[0]] * 2).astype(np.int16)
    write_series(tmp_path / "export", image, SeriesInstanceUID="2.25.7", SeriesNumber=7)
    write_series(tmp_path / "export", prefix="B")
    assert "set series" in command("infer", trained_run, "export", "-o", "out", code=1)
    command("infer", trained_run, "export", "-o", "out", "--set", "series=7")
    expected = nibabel.load(tmp_path / "out" / "export_pred.nii.gz").get_fdata() > 0
    assert expected.any()
    np.testing.assert_array_equal(read_mask("out/export_pred.seg.dcm", read_scan("export", 7)), expected)


def test_run_does_not_keep_the_series_of_its_training_data(command, tmp_path):
    for index in range(2):
        identity = {"PatientID": f"MRN{index}", "FrameOfReferenceUID": f"2.25.20{index}"}
        write_series(tmp_path / f"export/{index}", VOXELS - index, SeriesInstanceUID=f"2.25.3{index}", **identity)
        write_segmentation(tmp_path / f"export/{index}/seg.dcm", VOXELS[:1] > 15000, [0], **identity)
    settings = ("--set", "epochs=1", "--set", "steps_per_epoch=1", "--set", "series=1")
    command("train", "lesion_2d_segmentation", "export", "-o", "run", *settings)
    command("infer", "run", write_series(tmp_path / "new", SeriesNumber=5), "-o", "out")
    assert (tmp_path / "out/new_pred.seg.dcm").is_file()
