import mmap
import os

import nibabel
import numpy as np
import SimpleITK
from monai.transforms import Compose

from monai_ext.data import VolumeCacheDataset
from monai_ext.phantoms import volume_phantom
from monai_ext.transforms import LoadScand, LoadScanMaskd, NormalizeScand
from tests.data.segmentation_cases import write_volume_case


def make_dataset(cases, directory, window=(-200, 200), spacing=None):
    load = Compose([LoadScand("image"), LoadScanMaskd("label", label_values=[1, 2]), NormalizeScand("image", window)])
    return VolumeCacheDataset(cases, load, directory / "cache", spacing=spacing)


def test_cache_preserves_geometry_and_is_memory_mapped(tmp_path):
    image, label = volume_phantom()
    case = write_volume_case(tmp_path, "a", image, label, orientation=((1, -1), (2, 1), (0, -1)))
    unresampled = make_dataset([case], tmp_path).volume(0)
    assert isinstance(unresampled["image"].base, mmap.mmap)
    np.testing.assert_allclose(unresampled["image"][0], image.clip(-200, 200) / 100, atol=1e-3)
    np.testing.assert_array_equal(unresampled["label"][0], label)
    upsampled = make_dataset([case], tmp_path, spacing=[[1, 1, 1]] * 3).volume(0)
    assert upsampled["label"].shape == (1, 64, 48, 48)
    for index in (1, 2):
        center = nibabel.affines.apply_affine(upsampled["affine"], np.argwhere(upsampled["label"][0] == index).mean(0))
        np.testing.assert_allclose(center, np.argwhere(label == index).mean(0) * (2, 2, 3), atol=0.25)
        assert (upsampled["label"][0][tuple(upsampled["locations"][index].T)] == index).all()


def test_cache_is_reused_until_setting_or_content_changes(tmp_path, monkeypatch):
    image, label = volume_phantom()
    nifti = write_volume_case(tmp_path, "a", image, label)
    case = nifti | {"image": tmp_path / "a.mhd"}
    SimpleITK.WriteImage(SimpleITK.ReadImage(nifti["image"]), case["image"])
    expected = np.array(make_dataset([case], tmp_path).volume(0)["image"])
    with monkeypatch.context() as patch:
        patch.delattr(VolumeCacheDataset, "_write_entry")
        np.testing.assert_array_equal(make_dataset([case], tmp_path).volume(0)["image"], expected)
    os.truncate(next(tmp_path.glob("cache/*.image.npy")), 500)
    np.testing.assert_array_equal(make_dataset([case], tmp_path).volume(0)["image"], expected)
    assert not np.array_equal(make_dataset([case], tmp_path, window=(-300, 200)).volume(0)["image"], expected)
    (tmp_path / "a.raw").write_bytes((-image).tobytes("F"))  # the header and the file sizes are unchanged
    np.testing.assert_array_equal(make_dataset([case], tmp_path).volume(0)["image"], -expected)
    write_volume_case(tmp_path, "a", image, label.clip(0, 1))
    assert list(make_dataset([case], tmp_path).volume(0)["locations"]) == [1]


def test_rare_class_increases_case_weight(tmp_path):
    cases = [write_volume_case(tmp_path, str(seed), *volume_phantom(seed=seed, lesions=seed == 0)) for seed in range(4)]
    weights = make_dataset(cases, tmp_path).weights
    np.testing.assert_allclose(weights / weights.sum(), np.array([7, 3, 3, 3]) / 16)


def test_cropping_to_the_body_keeps_the_geometry_and_every_label(tmp_path):
    image, label = volume_phantom()
    image, label = np.pad(image, 20, constant_values=-1000), np.pad(label, 20)
    load = make_dataset([], tmp_path).load

    def make_cropped_dataset():
        case = write_volume_case(tmp_path, "a", image, label, orientation=((1, -1), (2, 1), (0, -1)))
        return VolumeCacheDataset([case], load, tmp_path / "cache", crop_to_body=True)

    assert make_cropped_dataset().is_cropped
    volume = make_cropped_dataset().volume(0)
    assert volume["label"].size < label.size / 3
    positions = nibabel.affines.apply_affine(volume["affine"], np.argwhere(volume["label"][0]))
    np.testing.assert_allclose(positions, np.argwhere(label) * (2, 2, 3), atol=1e-4)
    label[0, 0, 0] = 1
    assert not make_cropped_dataset().is_cropped
    np.testing.assert_array_equal(make_cropped_dataset().volume(0)["label"][0], label)
