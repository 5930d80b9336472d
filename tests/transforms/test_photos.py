import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.data import InputError
from monai_ext.phantoms import scene_phantom
from monai_ext.transforms import LoadPhoto

RGB = scene_phantom((20, 30))[0]
GRAY = RGB[..., 1]


def load_pixels(path):
    return LoadPhoto()(path).permute(1, 2, 0).numpy() * 255


@pytest.mark.parametrize("extension", ["png", "tif"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "LA", "P"])
def test_image_mode_is_composited_over_white(mode, extension, tmp_path):
    image = Image.fromarray(np.dstack([RGB, GRAY]) if "A" in mode else RGB).convert(mode)
    image.save(tmp_path / f"photo.{extension}")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    np.testing.assert_allclose(load_pixels(tmp_path / f"photo.{extension}"), np.asarray(expected)[..., :3], atol=1.01)


def test_16_bit_image_equals_8_bit_image(tmp_path):
    tifffile.imwrite(tmp_path / "uint16.tif", RGB.astype(np.uint16) * 257)
    np.testing.assert_allclose(load_pixels(tmp_path / "uint16.tif"), RGB, atol=1e-3)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "rotated.jpg", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(load_pixels(tmp_path / "rotated.jpg"), RGB, atol=6)


def test_ct_image_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "ct.tif", np.full((20, 30), -1000, np.int16))
    with pytest.raises(InputError, match=r"ct\.tif: expected a grayscale or RGB image"):
        LoadPhoto()(tmp_path / "ct.tif")


def test_tiff_stack_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([GRAY] * 5))
    with pytest.raises(InputError, match=r"stack\.tif: expected one 2D image"):
        LoadPhoto()(tmp_path / "stack.tif")
