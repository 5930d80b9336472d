import nibabel
import numpy as np
import pytest
import shapely
import SimpleITK

from monai_ext.data import InputError, read_mask, read_scan
from monai_ext.data.readers.dicom.labels import read_dicom_segments
from monai_ext.data.readers.dicom.structure_set import fill_polygons
from tests.data.dicom_files import (
    AXIAL,
    OBLIQUE,
    VOXELS,
    build_item,
    write_segmentation,
    write_series,
    write_structure_set,
)

MASK = (VOXELS > 20000) & np.isin(np.arange(6), (1, 2, 4))[:, None, None]
INDICES = [4, 1, 2]
OUTER = [(0.6, 0.6), (8.4, 0.6), (8.4, 7.4), (0.6, 7.4)]
INNER = [(2.6, 2.6), (5.4, 2.6), (5.4, 4.4), (2.6, 4.4)]
RING = np.zeros((9, 11), bool)
RING[1:8, 1:9], RING[3:5, 3:6] = True, False


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return read_scan(write_series(tmp_path_factory.mktemp("series")))


def expand_segment(segment, scan):
    mask = np.zeros(scan.values.shape[1:], bool)
    mask[segment.box] = segment.mask
    return mask


def read_reference(path, scan):
    """Resample an NRRD file to the grid of `scan` with ITK."""
    reference = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(scan.path)))
    image = SimpleITK.Resample(SimpleITK.ReadImage(path), reference, interpolator=SimpleITK.sitkNearestNeighbor)
    return SimpleITK.GetArrayFromImage(image).T


@pytest.mark.parametrize("is_padded", [False, True])
def test_omitted_and_unaligned_frames_are_placed_by_position(tmp_path, scan, is_padded):
    pixel_data = np.packbits(MASK[INDICES].reshape(3 if is_padded else 1, -1), 1, bitorder="little").tobytes()
    path = write_segmentation(tmp_path / "a.dcm", MASK[INDICES], INDICES, PixelData=pixel_data)
    np.testing.assert_array_equal(read_mask(path, scan).T, MASK)


def test_fractional_segment_is_thresholded_at_half(tmp_path, scan):
    fractions = np.where(MASK[INDICES], 50, 49).astype(np.uint8)
    attributes = {"BitsAllocated": 8, "BitsStored": 8, "PixelData": fractions.tobytes(), "MaximumFractionalValue": 100}
    path = write_segmentation(tmp_path / "a.dcm", fractions, INDICES, SegmentationType="FRACTIONAL", **attributes)
    np.testing.assert_array_equal(read_mask(path, scan).T, MASK)


def test_labels_align_with_a_reoriented_nifti_copy(tmp_path, scan):
    converted = nibabel.Nifti1Image(scan.values[0], scan.affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    converted.to_filename(tmp_path / "a.nii")
    image = read_scan(tmp_path / "a.nii")
    actual = read_mask(write_segmentation(tmp_path / "a.dcm", MASK[INDICES], INDICES), image)
    assert sorted(image.values[0][actual > 0]) == sorted(VOXELS[MASK])
    actual = read_mask(write_structure_set(tmp_path / "b.dcm", {"a": [(1, OUTER), (1, INNER)]}), image)
    assert sorted(image.values[0][actual > 0]) == sorted(VOXELS[1][RING])


def test_coarser_segmentation_is_resampled(tmp_path, scan):
    frames = np.array([[[1, 0], [0, 1]], [[0, 1], [0, 0]]], bool)
    path = write_segmentation(tmp_path / "a.dcm", frames, [1, 4], {"spacing": (2.1, 2.4), "thickness": 7.5})
    expected = np.pad(np.kron(frames, np.ones((3, 3, 3), bool))[:, 1:, 1:], [(0, 0), (0, 4), (0, 6)])
    np.testing.assert_array_equal(read_mask(path, scan).T, expected)


@pytest.mark.parametrize(
    ("indices", "attributes", "message"),
    [
        (INDICES, {"PatientID": "P2"}, "another PatientID"),
        (INDICES, {"FrameOfReferenceUID": "2.25.9"}, "another frame of reference"),
        (INDICES, {"ReferencedSeriesSequence": [build_item(SeriesInstanceUID="2.25.9")]}, "another series"),
        (INDICES, {"geometry": {"orientation": OBLIQUE}}, "oblique"),
        ([20, 21, 22], {}, "outside"),
        (INDICES, {"PixelData": bytes(20)}, "truncated"),
        (INDICES, {"SegmentSequence": [build_item(SegmentNumber=2)]}, "undefined segment number 1"),
    ],
)
def test_invalid_or_unrelated_segmentation_is_rejected(tmp_path, scan, indices, attributes, message):
    with pytest.raises(InputError, match=f"a.dcm: .*{message}"):
        read_mask(write_segmentation(tmp_path / "a.dcm", MASK[INDICES], indices, **attributes), scan)


@pytest.mark.parametrize("orientation", [AXIAL, OBLIQUE])
def test_structure_set_has_holes_keyholes_names_and_colors(tmp_path, orientation):
    scan = read_scan(write_series(tmp_path, orientation=orientation))
    keyhole = [*OUTER, OUTER[0], INNER[0], *INNER[::-1]]
    rois = {"ring": [(1, OUTER), (1, INNER), (3, keyhole)], "isocenter": [(2, [(4, 4)])], "empty": []}
    ring, empty = read_dicom_segments(write_structure_set(tmp_path / "RS.dcm", rois, orientation), scan)
    np.testing.assert_array_equal(expand_segment(ring, scan).T, RING & np.isin(range(6), (1, 3))[:, None, None])
    assert (ring.name, ring.value, ring.color, empty.name, empty.mask.size) == ("ring", 4, (255, 0, 4), "empty", 0)


def test_contours_between_slices_fill_their_slab(tmp_path, scan):
    path = write_structure_set(tmp_path / "RS.dcm", {"a": [(0.5, OUTER), (2.5, INNER)]})
    assert np.count_nonzero(read_mask(path, scan), axis=(0, 1)).tolist() == [56, 56, 6, 6, 0, 0]


def test_truncated_structure_set_is_rejected(tmp_path, scan):
    content = write_structure_set(path := tmp_path / "RS.dcm", {"a": [(1, OUTER), (2, OUTER)]}).read_bytes()
    for length in range(len(content) - 330, len(content) - 10, 9):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"RS.dcm"):
            read_mask(path, scan)


@pytest.mark.parametrize("step", [1, 0.25, 0.07])
def test_filled_polygon_matches_shapely(step):
    random = np.random.default_rng(0)
    for _ in range(20):
        points = (random.uniform(-3, 15, (9, 2)) / step).round() * step
        points = np.where(np.abs(points - points.round()) < 0.03, points.round(), points)
        polygon = shapely.concave_hull(shapely.multipoints(points), 0.3)
        expected = shapely.dwithin(polygon, shapely.points(*np.indices((10, 12))), 1e-9)
        np.testing.assert_array_equal(fill_polygons([shapely.get_coordinates(polygon)], (10, 12)), expected)


@pytest.mark.parametrize(
    ("series", "name", "reference"),
    [
        ("ct-3slice", "liver.dcm", "liver_seg.nrrd"),
        ("23x38x3/image", "23x38x3/seg/label.seg", "23x38x3/nrrd/label.nrrd"),
        ("24x38x3/image", "24x38x3/seg/label.seg", "24x38x3/nrrd/label.nrrd"),
        ("24x38x3/image", "sparse-labelmap-noppv.dcm", "sparse_labelmap_noppv_seg.nrrd"),
        ("24x38x3/image", "sparse-labelmap-ppv5.dcm", "sparse_labelmap_ppv5_seg.nrrd"),
    ],
)
def test_real_segmentation_equals_its_reference(real_data, series, name, reference):
    directory = real_data / "formats" / "dcmqi"
    scan = read_scan(directory / series)
    expected = read_reference(directory / reference, scan)
    if "ppv5" in name:  # the reference fills the omitted frame with the PixelPaddingValue, which is no segment
        expected[expected == 5] = 0
    assert expected.any()
    np.testing.assert_array_equal(read_mask(directory / name, scan), expected)


def test_real_overlapping_segments_equal_their_references(real_data):
    directory = real_data / "formats" / "dcmqi"
    scan = read_scan(directory / "ct-3slice")
    layers = [read_reference(directory / f"partial_overlaps-{number}.nrrd", scan) for number in (1, 2, 3)]
    segments = read_dicom_segments(directory / "partial_overlaps.dcm", scan)
    assert [segment.value for segment in segments] == [1, 2, 3, 4, 5]
    for segment in segments:
        np.testing.assert_array_equal(expand_segment(segment, scan), np.equal(layers, segment.value).any(axis=0))
