import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset, FileMetaDataset

from monai_ext.data import InputError, open_slide, read_metastasis_cases, read_metastasis_inputs
from monai_ext.inferers import make_normalizer, normalize_files
from monai_ext.phantoms import histology_phantom
from tests.data.dicom_files import build_item
from tests.slide_files import create_files

IMAGE = histology_phantom((256, 384)).image


def write_dicom_slide(directory, series_number=1, suffix=".dcm"):
    """Write a label and two levels, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, (flavor, image) in enumerate(
        [("LABEL", IMAGE[:, :64, :64]), ("VOLUME", IMAGE[:, ::2, ::2]), ("VOLUME", IMAGE)]
    ):
        _, height, width = image.shape
        tiles = image.reshape(3, height // 64, 64, width // 64, 64).transpose(1, 3, 2, 4, 0).reshape(-1, 64, 64, 3)
        dataset, measures, groups = Dataset(), Dataset(), Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.set_pixel_data(tiles, "RGB", 8)
        measures.PixelSpacing = [0.0005 * 384 / width] * 2
        groups.PixelMeasuresSequence = [measures]
        attributes = {
            "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            "SeriesInstanceUID": f"2.25.{series_number}",
            "Modality": "SM",
            "ImageType": ["ORIGINAL", "PRIMARY", flavor, "NONE"],
            "DimensionOrganizationType": "TILED_FULL",
            "TotalPixelMatrixColumns": width,
            "TotalPixelMatrixRows": height,
            "SharedFunctionalGroupsSequence": [groups],
        }
        dataset.update(attributes)
        paths.append(directory / f"series{series_number}_{index}{suffix}")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def test_directory_and_each_file_open_whole_pyramid(tmp_path):
    for path in (tmp_path, *write_dicom_slide(tmp_path)):
        with open_slide(path) as slide:
            assert (slide.mpp, len(slide.levels)) == ((0.5, 0.5), 2)
            np.testing.assert_array_equal(slide.read((0, 0), (256, 384)), IMAGE)
    write_dicom_slide(tmp_path, 2)
    with pytest.raises(InputError, match="one DICOM slide, got 2"):
        open_slide(tmp_path)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_jpeg_ls_tiles_are_decoded(tmp_path, is_sparse):
    for path in write_dicom_slide(tmp_path):
        dataset = pydicom.dcmread(path)
        frames = [imagecodecs.jpegls_encode(tile) for tile in dataset.pixel_array.reshape(-1, 64, 64, 3)]
        if is_sparse and dataset.TotalPixelMatrixColumns == 384:  # in reverse order, without the first tile
            frames, dataset.NumberOfFrames, dataset.DimensionOrganizationType = frames[:0:-1], 23, "TILED_SPARSE"
            positions = [
                build_item(
                    RowPositionInTotalImagePixelMatrix=64 * row + 1,
                    ColumnPositionInTotalImagePixelMatrix=64 * column + 1,
                )
                for row, column in np.ndindex(4, 6)
            ]
            dataset.PerFrameFunctionalGroupsSequence = [
                build_item(PlanePositionSlideSequence=[item]) for item in positions[:0:-1]
            ]
        dataset.PixelData = pydicom.encaps.encapsulate(frames, fragments_per_frame=1 + is_sparse, has_bot=is_sparse)
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLSLossless
        dataset.save_as(path)
    expected = IMAGE.copy()
    if is_sparse:
        expected[:, :64, :64] = 255
    with open_slide(tmp_path) as slide:
        assert (slide.mpp, slide.levels) == ((0.5, 0.5), [((256, 384), 1), ((128, 192), 2)])
        np.testing.assert_array_equal(slide.read((10, 20), (246, 364)), expected[:, 10:, 20:])
        np.testing.assert_array_equal(slide.read((0, 0), (128, 192), 1), IMAGE[:, ::2, ::2])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        open_slide(tmp_path)


@pytest.mark.parametrize("stem", ["sm_image_jpegls", "sm_image_jpegls_nobot"])
def test_real_jpeg_ls_slide_equals_its_uncompressed_copy(real_data, tmp_path, stem):
    paths = [real_data / f"formats/highdicom/{name}.dcm" for name in (stem, "sm_image")]
    with open_slide(shutil.copy(paths[0], tmp_path)) as slide:
        actual = slide.read((0, 10), (10, 10)).transpose(1, 2, 0)
    np.testing.assert_array_equal(actual, pydicom.dcmread(paths[1]).pixel_array[1])


def test_each_series_is_one_case(tmp_path):
    write_dicom_slide(tmp_path / "p1_node_0", 1, suffix="")
    files = [path for number in (2, 3) for path in write_dicom_slide(tmp_path / "flat", number)]
    (tmp_path / "flat/corrupt.dcm").write_bytes(files[0].read_bytes()[:150])
    cases = read_metastasis_inputs(tmp_path)
    assert [case["image"].name for case in cases] == ["corrupt.dcm", "series2_2.dcm", "series3_2.dcm", "p1_node_0"]
    assert all(case["is_slide"] for case in cases)
    assert cases[-1]["patient"] == "p1"
    assert [case["image"] for case in read_metastasis_inputs(files)] == files[2::3]
    assert [case["image"] for case in read_metastasis_inputs(tmp_path / "p1_node_0")] == [tmp_path / "p1_node_0"]


def test_annotations_pair_with_dicom_directory_and_ome_tiff(tmp_path):
    write_dicom_slide(tmp_path / "1.2.3")
    create_files(tmp_path, "1.2.3.geojson", "b.ome.tif", "b.geojson", "c.ome.tif", "c.ome.tif.geojson")
    labels = {case["image"].name: case["label"].name for case in read_metastasis_cases(tmp_path)}
    assert labels == {"1.2.3": "1.2.3.geojson", "b.ome.tif": "b.geojson", "c.ome.tif": "c.ome.tif.geojson"}


def test_dicom_slide_is_normalized_to_tiff(tmp_path):
    write_dicom_slide(tmp_path / "slides/a")
    written = normalize_files(make_normalizer("macenko"), tmp_path / "slides", tmp_path / "output")
    assert written == [tmp_path / "output/a.tif"]
    with open_slide(written[0]) as slide:
        assert (slide.shape, slide.mpp) == ((256, 384), (0.5, 0.5))


def test_real_slide_matches_pydicom(real_data):
    dataset = pydicom.dcmread(path := real_data / "formats/highdicom/sm_image_dots.dcm")
    with open_slide(path) as slide:
        assert (slide.mpp, slide.icc_profile) == ((0.499, 0.499), dataset.OpticalPathSequence[0].ICCProfile)
        np.testing.assert_array_equal(slide.read((0, 10), (10, 10)).transpose(1, 2, 0), dataset.pixel_array[1])
