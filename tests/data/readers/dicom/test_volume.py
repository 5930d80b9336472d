import shutil
import tracemalloc
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid
from pydicom.encaps import encapsulate

from monai_ext.data import InputError, read_scan
from monai_ext.transforms import LoadNeedleCase, LoadScan
from tests.data.dicom_files import (
    AXIAL,
    OBLIQUE,
    VOXELS,
    build_item,
    compute_position,
    write_cine_loop,
    write_enhanced,
    write_file,
    write_radiograph,
    write_series,
)

PYDICOM_FILES = Path(pydicom.__file__).parent / "data" / "test_files"
SLOPES = [1, 0.0004, 0.25, 1.5, 3.7, 2]


def get_spacing(scan):
    return np.linalg.norm(scan.affine[:3, :3], axis=0).round(4).tolist()


@pytest.mark.parametrize("orientation", [AXIAL, OBLIQUE, (0, 1, 0, 0, 0, -1)])
def test_series_matches_itk(tmp_path, orientation):
    scan = read_scan(write_series(tmp_path, orientation=orientation, RescaleSlope=1, RescaleIntercept=-1024))
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    np.testing.assert_array_equal(scan.values[0].T, VOXELS - 1024, strict=True)
    for index in ((0, 0, 0), (10, 0, 5), (0, 8, 5)):
        expected = np.multiply(image.TransformIndexToPhysicalPoint(index), (-1, -1, 1))
        np.testing.assert_allclose(scan.affine[:3] @ (*index, 1), expected, atol=1e-4)


@pytest.mark.parametrize("slopes", [SLOPES, [1, 1, 1, 3, 1, -70000]])
def test_each_slice_is_rescaled(tmp_path, slopes):
    intercepts = [0, -1024, 5, 0, 0, 40000]
    write_series(tmp_path, per_slice={"RescaleSlope": slopes, "RescaleIntercept": intercepts})
    np.testing.assert_allclose(read_scan(tmp_path).values[0], VOXELS.T * np.array(slopes) + intercepts, rtol=1e-6)


def test_enhanced_frames_are_sorted_rescaled_and_spaced_by_position(tmp_path):
    scan = read_scan(write_enhanced(tmp_path / "a.dcm", slopes=SLOPES))
    np.testing.assert_allclose(scan.values[0], VOXELS.T * np.array(SLOPES), rtol=1e-6)
    assert get_spacing(scan) == [0.8, 0.7, 2.5]


def test_enhanced_files_of_one_concatenation_are_joined(tmp_path):
    write_enhanced(tmp_path / "a.dcm", order=(5, 4, 3))
    write_enhanced(tmp_path / "b.dcm", order=(2, 1, 0))
    np.testing.assert_array_equal(read_scan(tmp_path).values[0].T, VOXELS)


def test_nuclear_medicine_slices_follow_signed_spacing(tmp_path):
    detector = build_item(ImagePositionPatient=(0, 0, 50), ImageOrientationPatient=AXIAL)
    attributes = {"PixelSpacing": (4, 4), "SpacingBetweenSlices": -4, "SliceVector": (1, 2, 3, 4, 5, 6)}
    scan = read_scan(
        write_file(tmp_path / "a", VOXELS, Modality="NM", DetectorInformationSequence=[detector], **attributes)
    )
    np.testing.assert_array_equal(scan.values[0].T, VOXELS[::-1])
    assert scan.affine[2].tolist() == [0, 0, 4, 30]


@pytest.mark.parametrize(
    ("per_slice", "message"),
    [
        ({"ImageOrientationPatient": [AXIAL] * 5 + [OBLIQUE]}, "mixed orientations"),
        ({"ImagePositionPatient": [compute_position(index // 2) for index in range(6)]}, "6 images at 3 positions"),
        ({"ImagePositionPatient": list(map(compute_position, (0, 1, 2, 4, 5, 6)))}, "missing after slice 3 of 6"),
        ({"ImagePositionPatient": [*map(compute_position, range(5)), None]}, "lack ImagePositionPatient"),
        ({"PixelSpacing": [(1, 1)] * 5 + [(2, 2)]}, "differ in PixelSpacing: 1 to 2 mm"),
        ({"Rows": [9] * 5 + [8]}, "differ in size"),
        ({"ImageOrientationPatient": [(0,) * 6] * 6}, "is invalid"),
        ({"ImageType": [("ORIGINAL", "PRIMARY", "MOSAIC")] * 6}, "mosaic"),
    ],
)
def test_slices_that_form_no_volume_are_rejected(tmp_path, per_slice, message):
    with pytest.raises(InputError, match=f"{tmp_path.name}: .*{message}"):
        read_scan(write_series(tmp_path, per_slice=per_slice))


def test_enhanced_file_with_repeated_positions_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"a.dcm: slice positions are repeated"):
        read_scan(write_enhanced(tmp_path / "a.dcm", order=(0, 1, 0, 1)))


def test_rounded_positions_are_uniform(tmp_path):
    positions = [(0, 0, round(0.625 * index, 1)) for index in range(6)]
    scan = read_scan(write_series(tmp_path, per_slice={"ImagePositionPatient": positions}))
    np.testing.assert_array_equal(scan.values[0].T, VOXELS)


@pytest.mark.parametrize("kept_bytes", [0, 100, 140, 400, 500, -2])
def test_truncated_last_slice_is_rejected(tmp_path, kept_bytes):
    path = (write_series(tmp_path) / "IM001").rename(tmp_path / "IM001.dcm")
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=r"IM001.dcm: .*(truncated|cannot be read)"):
        read_scan(tmp_path)


def test_declared_size_is_not_allocated(tmp_path):
    write_file(tmp_path / "a.dcm", VOXELS, Rows=10000, Columns=10000)
    with pytest.raises(InputError, match=r"a.dcm: file is truncated: expected 1,200,000,000 bytes"):
        read_scan(tmp_path / "a.dcm")


@pytest.mark.parametrize(
    ("indices", "thicknesses", "shear"),
    [(range(6), [2.5] * 6, 0.7), (range(6), [2.5] * 6, -1.3), ((0, 1, 2, 3.5, 5.5, 7.5), [2.5] * 3 + [5] * 3, 0.7)],
)
def test_tilted_slices_are_resampled_to_an_orthogonal_grid(tmp_path, indices, thicknesses, shear):
    gradient, positions = np.array([30, 100, 20]), [compute_position(index, OBLIQUE, shear) for index in indices]
    steps = np.reshape(OBLIQUE, (2, 3)) * [[0.8], [0.7]]
    points = np.array(positions)[:, None, None] + np.moveaxis(np.indices((9, 11))[::-1], 0, -1) @ steps
    per_slice = {"ImagePositionPatient": positions, "SliceThickness": thicknesses}
    voxels = (points @ gradient).round().astype(np.int16)
    scan = read_scan(write_series(tmp_path, voxels, OBLIQUE, per_slice=per_slice))
    axes = scan.affine[:3, :3]
    np.testing.assert_allclose(axes.T @ axes, np.diag([0.8, 0.7, 2.5]) ** 2, atol=1e-4)
    # Linear interpolation reproduces a linear function of the patient coordinates.
    for index, position in enumerate(positions[:-1]):
        center = (np.add(position, positions[index + 1]) / 2 + (5, 4) @ steps) * (-1, -1, 1)
        voxel = np.linalg.solve(scan.affine, [*center, 1]).round()
        expected = (scan.affine @ voxel)[:3] * (-1, -1, 1) @ gradient
        assert scan.values[0][tuple(voxel[:3].astype(int))] == pytest.approx(expected, abs=1.5)


def test_cine_loop_has_no_voxel_size(tmp_path):
    scan = read_scan(path := write_cine_loop(tmp_path / "a.dcm"))
    np.testing.assert_array_equal(scan.values[0].T, VOXELS.astype(np.uint8))
    assert scan.grid["mm_per_unit"] == 0
    with pytest.raises(InputError, match="no voxel size"):
        LoadNeedleCase()({"image": path})


def test_monochrome1_is_inverted_like_itk(tmp_path):
    pixels = VOXELS[0].astype(np.uint16) % 4096
    path = write_radiograph(
        tmp_path / "a.dcm", pixels, PhotometricInterpretation="MONOCHROME1", BitsStored=12, HighBit=11
    )
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.values[0].T, SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)))
    np.testing.assert_array_equal(scan.values[0, ..., 0].T, 4095 - pixels)
    assert get_spacing(scan)[:2] == [0.3, 0.2]


def test_modality_lut_is_applied(tmp_path):
    lut = build_item(LUTDescriptor=(4, 0, 16))
    lut.add_new("LUTData", "US", [7, 70, 700, 7000])
    path = write_radiograph(tmp_path / "a.dcm", np.array([[0, 3], [2, 1]], np.uint16), ModalityLUTSequence=[lut])
    assert read_scan(path).values[0, ..., 0].T.tolist() == [[7, 7000], [700, 70]]


def test_gray_rgb_image_suits_a_gray_model(tmp_path):
    gray = VOXELS[0].astype(np.uint8)
    color = {"SamplesPerPixel": 3, "PlanarConfiguration": 1, "PhotometricInterpretation": "RGB"}
    path = write_radiograph(tmp_path / "a.dcm", gray, PixelData=gray.tobytes() * 3, **color)
    np.testing.assert_array_equal(LoadScan(1)(path)[0, ..., 0].T, gray)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEGLosslessSV1,
            lambda pixels: imagecodecs.jpeg8_encode(pixels.view("u2"), lossless=True, bitspersample=16),
        ),
        (uid.JPEGLossless, lambda pixels: imagecodecs.ljpeg_encode(pixels.view("u2"), bitspersample=16)),
        (uid.JPEGLSLossless, lambda pixels: imagecodecs.jpegls_encode(pixels.view("u2"))),
        (uid.JPEG2000Lossless, lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True)),
    ],
)
def test_compressed_signed_series_is_lossless(tmp_path, syntax, encode):
    voxels = VOXELS - 2000
    frames = [bytes(encode(pixels)) for pixels in voxels]
    write_series(tmp_path, voxels, syntax=syntax, per_slice={"PixelData": [encapsulate([frame]) for frame in frames]})
    np.testing.assert_array_equal(read_scan(tmp_path).values[0].T, voxels)
    (tmp_path / "IM001").write_bytes((tmp_path / "IM001").read_bytes()[:-60])
    with pytest.raises(InputError, match="IM001"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *(f"MR_small_{name}" for name in ("RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless")),
        *(f"SC_rgb_{name}" for name in ("jpeg_gdcm", "dcmtk_+eb+cy+np", "dcmtk_+eb+cr", "rle_2frame", "gdcm_KY")),
        *("SC_rgb_jls_lossy_line", "SC_ybr_full_422_uncompressed", "JPGExtended", "image_dfl", "examples_palette"),
    ],
)
def test_transfer_syntax_matches_itk(name):
    expected = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(PYDICOM_FILES / f"{name}.dcm"))
    np.testing.assert_array_equal(read_scan(PYDICOM_FILES / f"{name}.dcm").values.T.squeeze(), expected.squeeze())


@pytest.mark.parametrize("name", ["SC_rgb_rle_16bit_2frame", "J2K_pixelrep_mismatch"])
def test_transfer_syntax_matches_pydicom_plugins(name):
    dataset = pydicom.dcmread(PYDICOM_FILES / f"{name}.dcm")
    expected = pydicom.pixels.apply_rescale(dataset.pixel_array, dataset)
    np.testing.assert_array_equal(read_scan(PYDICOM_FILES / f"{name}.dcm").values.T.squeeze(), expected)


def test_files_without_preamble_and_copies_are_read(tmp_path):
    for path in list(write_series(tmp_path).iterdir()):
        dataset = pydicom.dcmread(path)
        dataset.preamble, dataset.file_meta = None, pydicom.FileMetaDataset()
        dataset.save_as(path, implicit_vr=True, little_endian=True)
    shutil.copy(tmp_path / "IM002", tmp_path / "IM002 (1)")
    np.testing.assert_array_equal(read_scan(tmp_path).values[0].T, VOXELS)


def test_peak_memory_is_below_twice_the_volume(tmp_path):
    write_series(tmp_path, np.full((24, 256, 256), 3000, np.uint16), RescaleSlope=1, RescaleIntercept=-1024)
    tracemalloc.start()
    scan = read_scan(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scan.values.dtype == np.int16
    assert peak < 1.5 * scan.values.nbytes
