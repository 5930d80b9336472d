import imagecodecs
import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from monai_ext.data import InputError, read_scan
from monai_ext.phantoms import lesion_phantom

IMAGE, MASK = lesion_phantom((60, 80))
IMAGE_16_BIT = IMAGE.astype(np.uint16) * 15
VOXELS = np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7)


def write_rotated_image(path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(IMAGE)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("a.PNG", lambda path: Image.fromarray(IMAGE_16_BIT).save(path), [IMAGE_16_BIT]),
        (
            "a.png",
            lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([IMAGE_16_BIT] * 3))),
            [IMAGE_16_BIT] * 3,
        ),
        ("a.png", lambda path: Image.fromarray(IMAGE).convert("LA").save(path), [IMAGE]),
        ("a.png", lambda path: Image.fromarray(np.dstack([IMAGE, MASK * np.uint8(255)])).save(path), [IMAGE * MASK]),
        ("a.png", write_rotated_image, [IMAGE]),
        ("a.tif", write_rotated_image, [IMAGE]),
        ("a.tif", lambda path: tifffile.imwrite(path, IMAGE_16_BIT, byteorder=">", compression="lzw"), [IMAGE_16_BIT]),
        ("a.tif", lambda path: tifffile.imwrite(path, 255 - IMAGE, photometric="miniswhite"), [IMAGE]),
        (
            "a.tiff",
            lambda path: tifffile.imwrite(path, np.stack([IMAGE_16_BIT, IMAGE_16_BIT + 1]), imagej=True),
            [IMAGE_16_BIT, IMAGE_16_BIT + 1],
        ),
        ("a.tif", lambda path: tifffile.imwrite(path, np.stack([IMAGE_16_BIT] * 5)), [np.dstack([IMAGE_16_BIT.T] * 5)]),
    ],
)
def test_image_is_read_in_display_orientation(tmp_path, name, write, expected):
    write(tmp_path / name)
    np.testing.assert_array_equal(read_scan(tmp_path / name).values, expected)


@pytest.mark.parametrize("extension", ["nrrd", "mha", "MHA"])
def test_itk_formats_match_nibabel(tmp_path, extension):
    affine = np.array([[0, -2, 0, 5], [0.5, 0, 0, -7], [0, 0, -3, 9], [0, 0, 0, 1]])
    nibabel.Nifti1Image(VOXELS, affine).to_filename(tmp_path / "a.nii")
    SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "a.nii"), tmp_path / f"b.{extension.lower()}")
    scan = read_scan((tmp_path / f"b.{extension.lower()}").rename(tmp_path / f"c.{extension}"))
    np.testing.assert_array_equal(scan.values[0], VOXELS)
    np.testing.assert_allclose(scan.affine, affine, atol=1e-5)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
@pytest.mark.parametrize("kept_fraction", [0, 0.7])
def test_empty_or_truncated_file_is_rejected_with_its_name(tmp_path, name, kept_fraction):
    path = tmp_path / name
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IMAGE), path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read_scan(path)


def test_oversized_nifti_header_is_rejected(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(InputError, match="30000 x 30000 x 30000; expected 1 to"):
        read_scan(tmp_path / "a.nii")


def test_real_edge_case_volumes_are_read_or_rejected(real_data):
    directory = real_data / "segmentation" / "awkward_volumes"
    for path in [*directory.glob("sct/*"), directory / "nibabel/anatomical.nii"]:
        expected = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)).T
        np.testing.assert_allclose(read_scan(path).values[0], expected, rtol=1e-5)
    assert read_scan(directory / "dicom/CT5N").values.shape == (1, 16, 16, 5)
    assert read_scan(directory / "dicom/CT_small.dcm").values.min() < -800
    assert read_scan(directory / "nibabel/functional.nii").values.shape == (20, 17, 21, 3)
    with pytest.raises(InputError, match=r"CT2: slice spacing is not uniform: .* 202 mm"):
        read_scan(directory / "dicom/CT2")
