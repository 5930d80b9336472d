import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from monai_ext.data import InputError
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import (
    LoadPatch,
    LoadPatchd,
    ReinhardNormalize,
)

TILE = histology_phantom(300, noise=4).image


def test_patch_is_resampled_only_with_file_mpp(tmp_path):
    Image.fromarray(np.moveaxis(TILE, 0, -1)).save(path := tmp_path / "patch.png")
    load = LoadPatchd("image", mpp=1.0, size=96)
    assert torch.equal(load({"image": path})["image"], torch.from_numpy(TILE))
    assert load({"image": path, "mpp": 0.25})["image"].shape == (3, 75, 75)
    with pytest.raises(InputError, match=r"patch\.png: .* too small"):
        load({"image": path, "mpp": 0.05})


def test_slide_patch_is_centered_on_point(tmp_path):
    tifffile.imwrite(tmp_path / "slide.tif", np.moveaxis(TILE, 0, -1), tile=(64, 64))
    patch = LoadPatch(1.0, 40)(tmp_path / "slide.tif", (100.0, 200.0), 1.0)
    assert np.array_equal(patch, TILE[:, 80:120, 180:220])


def test_stated_resolution_is_used_and_unknown_scale_requires_training_shape(tmp_path):
    load, pixels = LoadPatch(1.0, 180, unscaled_shapes=[[96, 96]]), np.moveaxis(TILE, 0, -1)
    tifffile.imwrite(tmp_path / "tagged.tif", pixels, resolution=(4e4, 4e4), resolutionunit="CENTIMETER")
    assert load(tmp_path / "tagged.tif", file_mpp=0.5).shape == (3, 75, 75)
    Image.fromarray(pixels[:96, :96]).save(tmp_path / "small.png", dpi=(2400, 2400))
    assert np.array_equal(load(tmp_path / "small.png"), TILE[:, :96, :96])
    Image.fromarray(pixels).save(tmp_path / "large.png", dpi=(72, 72))
    assert load(tmp_path / "large.png", file_mpp=0.5).shape == (3, 150, 150)
    with pytest.raises(InputError, match=r"large\.png: the scale is unknown.*--set mpp="):
        load(tmp_path / "large.png")


def test_slide_patches_use_one_stain_estimate(tmp_path):
    tifffile.imwrite(path := tmp_path / "slide.tif", np.moveaxis(TILE, 0, -1), tile=(64, 64))
    load = LoadPatch(1.0, 40, normalizer=ReinhardNormalize())
    first, second = (load(path, (100.0, x), 1.0) for x in (200.0, 220.0))
    assert torch.equal(first[..., 20:], second[..., :20])
    assert not np.array_equal(first, TILE[:, 80:120, 180:220])
