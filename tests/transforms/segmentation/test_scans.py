import pickle

import nibabel
import numpy as np
import pytest
from monai.data import DataLoader, Dataset
from monai.transforms import Compose
from PIL import Image

from monai_ext.data import InputError
from monai_ext.phantoms import lesion_phantom
from monai_ext.transforms import (
    LoadScan,
    LoadScand,
    LoadScanMask,
    LoadScanMaskd,
    NormalizeScan,
)


def test_image_is_not_transposed_in_data_loader_worker(tmp_path):
    image, mask = lesion_phantom((40, 56))
    Image.fromarray(image).save(tmp_path / "a.png")
    Image.fromarray(mask).save(tmp_path / "m.png")
    load = pickle.loads(pickle.dumps(Compose([LoadScand("image"), LoadScanMaskd("label")])))
    case = {"image": str(tmp_path / "a.png"), "label": str(tmp_path / "m.png")}
    batch = next(iter(DataLoader(Dataset([case], load), num_workers=1)))
    np.testing.assert_array_equal(batch["image"][0, 0], image)
    np.testing.assert_array_equal(batch["label"][0, 0], mask)


def test_grayscale_converts_to_and_from_rgb_and_color_is_rejected(tmp_path):
    gray = lesion_phantom((20, 24))[0]
    Image.fromarray(gray).save(tmp_path / "gray.png")
    Image.fromarray(gray).convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(np.dstack([gray, gray // 2, gray])).save(tmp_path / "color.png")
    np.testing.assert_array_equal(LoadScan(1)(tmp_path / "rgba.png"), gray[None])
    np.testing.assert_array_equal(LoadScan(3)(tmp_path / "gray.png"), [gray] * 3)
    with pytest.raises(InputError, match=r"color.png: has 3 channels, but the model requires 1"):
        LoadScan(1)(tmp_path / "color.png")


def test_mask_values_are_mapped_to_class_indices(tmp_path):
    values = np.zeros((12, 12, 3), np.uint8)
    values[:4], values[8:], values[6, 6, 0] = 10, 30, 99
    for name in ("image", "mask"):
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(tmp_path / f"{name}.nii")
    image = LoadScan()(tmp_path / "image.nii")
    np.testing.assert_array_equal(
        LoadScanMask([10, 20, 30, 99])(tmp_path / "mask.nii", image)[0], (values // 10).clip(max=4)
    )
    with pytest.raises(InputError, match=r"mask.nii: unknown mask value 99 in 1 pixels"):
        LoadScanMask([10, 20, 30])(tmp_path / "mask.nii", image)
    with pytest.raises(InputError, match=r"mask.nii: unknown mask value 30"):
        LoadScanMask([10, 20])(tmp_path / "mask.nii", image)


def test_z_score_is_invariant_to_units_and_robust_to_air():
    image = lesion_phantom()[0][None].astype(np.float32)
    normalized = NormalizeScan()(image)
    np.testing.assert_allclose(NormalizeScan()(image * 1e-6 + 1e-4), normalized, atol=1e-2)
    is_body = image > image.mean()
    assert normalized[is_body].mean() == pytest.approx(0, abs=1e-4)
    assert normalized[is_body].std() == pytest.approx(1, abs=1e-3)
    padded = np.pad(image, ((0, 0), (0, 100), (0, 0)))
    global_z_scores = [(values - values.mean()) / values.std() for values in (image, padded)]
    assert (
        np.abs(NormalizeScan()(padded)[:, :144] - normalized).mean()
        < np.abs(global_z_scores[1][:, :144] - global_z_scores[0]).mean() / 2
    )


@pytest.mark.parametrize("fill", [0, 7, np.nan])
def test_constant_image_normalizes_to_zero(fill):
    assert not NormalizeScan()(np.full((2, 5, 5), fill, np.float32)).any()


def test_ct_window_is_rescaled_and_non_hu_image_is_rejected():
    values = np.array([[[-3000, -1000, -300, 400, 3000, np.nan]]], np.float32)
    np.testing.assert_allclose(NormalizeScan([-1000, 400])(values)[0, 0], [-2, -2, 0, 2, 2, -2], atol=1e-6)
    with pytest.raises(InputError, match="CT in HU"):
        NormalizeScan([-1000, 400])(np.arange(256.0).reshape(1, 16, 16))


def test_z_score_without_air_uses_all_voxels():
    values = np.random.default_rng(0).gamma(4, 1000, (1, 9, 8, 7)).astype(np.float32)
    np.testing.assert_allclose(NormalizeScan(has_air=False)(values), (values - values.mean()) / values.std(), atol=1e-5)


def test_companding_halves_the_contrast_at_its_width():
    hu = np.array([-2000, -1000, 9.5, 10.5, 59.5, 60.5, -40.5, -39.5, 1500, 3000], np.float32).reshape(1, 10, 1, 1)
    values = np.ravel(NormalizeScan((-1000, 1500), companding=(10, 50))(hu))
    np.testing.assert_allclose(values[[0, 1, -2, -1]], [-2, -2, 2, 2], atol=1e-5)
    slopes = values[3:8:2] - values[2:8:2]
    np.testing.assert_allclose(slopes / slopes[0], [1, 0.5, 0.5], rtol=0.01)
