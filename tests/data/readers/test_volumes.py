import nibabel
import numpy as np
import pytest
import SimpleITK
import torch

from monai_ext.data import InputError, SegmentationWriter, read_mask, read_scan
from monai_ext.transforms import LoadScan

TO_RAS = np.diag([-1.0, -1, 1, 1])
READABLE_FILES = [
    "dicom/CT5N",
    "dicom/CT_small.dcm",
    "elastix/3DCT_lung_baseline_small.mha",
    *(f"nibabel/{name}.nii" for name in ("anatomical", "functional", "resampled_anat_moved")),
    *(f"nibabel/{name}.nii.gz" for name in ("example_nifti2", "standard")),
    *(f"pyradiomics/breast1_{name}.nrrd" for name in ("image", "label")),
    *(f"sct/{name}.nii.gz" for name in ("dwi_mean", "mt1", "mt1_seg")),
]


@pytest.fixture
def edge_case_dir(real_data):
    return real_data / "segmentation" / "awkward_volumes"


def read_with_itk(path):
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    image = SimpleITK.ReadImage(files)
    volume = image[:, :, :, 0] if image.GetDimension() == 4 else image
    origin, *ends = (np.array(volume.TransformIndexToPhysicalPoint(index)) for index in np.eye(4, 3, -1, int).tolist())
    affine = nibabel.affines.from_matvec((np.array(ends) - origin).T, origin)
    return SimpleITK.GetArrayFromImage(volume).T, TO_RAS @ affine


def write_prediction(source, output_dir):
    image = LoadScan()(source)
    probabilities = torch.full((2, *image.shape[1:]), 0.5, dtype=torch.float16)
    item = {"name": "a", "image": image, "pred": image[:1] > 0, "probabilities": probabilities}
    SegmentationWriter(output_dir, probabilities=True)(item)
    assert (nibabel.load(output_dir / "a_prob.nii.gz").get_fdata() == 0.5).all()
    return output_dir / "a_pred.nii.gz"


@pytest.mark.parametrize("name", READABLE_FILES)
def test_volume_matches_nibabel_and_itk_and_prediction_keeps_its_grid(edge_case_dir, tmp_path, name):
    path = edge_case_dir / name
    scan, prediction_path = read_scan(path), write_prediction(path, tmp_path)
    if ".nii" in name:
        file = nibabel.load(path)
        voxels = np.moveaxis(file.get_fdata().reshape(*file.shape[:3], -1), -1, 0)
        np.testing.assert_allclose(scan.values, voxels, rtol=1e-6)
        np.testing.assert_array_equal(scan.affine, file.affine)
    np.testing.assert_allclose(nibabel.load(prediction_path).affine, scan.affine, atol=1e-4)
    if "nifti2" not in name:  # ITK cannot read NIfTI-2
        voxels, affine = read_with_itk(path)
        np.testing.assert_allclose(np.nan_to_num(scan.values[0]), voxels, rtol=1e-5)  # ITK reads NaN as 0
        np.testing.assert_allclose(scan.affine, affine, atol=1e-3)
        predicted, prediction_affine = read_with_itk(prediction_path)
        np.testing.assert_array_equal(predicted, voxels > 0)
        np.testing.assert_allclose(prediction_affine, affine, atol=1e-3)


def test_real_mask_is_accepted_only_on_image_grid(edge_case_dir):
    for image, mask in (("sct/mt1.nii.gz", "sct/mt1_seg.nii.gz"), (READABLE_FILES[8], READABLE_FILES[9])):
        np.testing.assert_array_equal(
            read_mask(edge_case_dir / mask, read_scan(edge_case_dir / image)), read_with_itk(edge_case_dir / mask)[0]
        )
    with pytest.raises(InputError, match=r"resampled_anat_moved.nii"):
        read_mask(
            edge_case_dir / "nibabel/standard.nii.gz", read_scan(edge_case_dir / "nibabel/resampled_anat_moved.nii")
        )


@pytest.mark.parametrize("form_codes", [(0, 0), (1, 0), (1, 2)])
def test_prediction_keeps_both_qform_and_sform(tmp_path, form_codes):
    file = nibabel.Nifti1Image(np.ones((4, 5, 6), np.int16), None)
    file.set_qform(nibabel.affines.from_matvec(np.diag([-2, 2, 3]), [5, 6, 7]), form_codes[0])
    file.set_sform(nibabel.affines.from_matvec(np.diag([2, 2, 3]), [-40, 0, 0]), form_codes[1])
    file.to_filename(tmp_path / "in.nii")
    prediction_path = write_prediction(tmp_path / "in.nii", tmp_path)
    np.testing.assert_allclose(read_with_itk(prediction_path)[1], read_with_itk(tmp_path / "in.nii")[1])
    np.testing.assert_allclose(nibabel.load(prediction_path).affine, nibabel.load(tmp_path / "in.nii").affine)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_big_endian_nifti_with_zero_offset_is_scaled_to_float32(tmp_path, name):
    voxels = np.arange(24, dtype=">i2").reshape(2, 3, 4)
    header = nibabel.Nifti1Header(endianness=">")
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    header.set_slope_inter(0.5, -3)
    assert header["vox_offset"] == 0
    with nibabel.openers.Opener(tmp_path / name, "wb") as file:
        file.write(header.binaryblock + bytes(4) + voxels.tobytes("F"))
    np.testing.assert_array_equal(read_scan(tmp_path / name).values[0], np.float32(voxels / 2 - 3), strict=True)
