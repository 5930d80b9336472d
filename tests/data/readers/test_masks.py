import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from monai_ext.data import InputError, read_mask, read_scan
from monai_ext.phantoms import lesion_phantom

IMAGE, MASK = lesion_phantom((60, 80))

VOXELS = np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7)


def make_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colors)
    return image


MASK_255 = MASK * np.uint8(255)

MASKS = {
    "0 and 1.png": Image.fromarray(MASK.astype(np.uint8)),
    "one bit.tif": Image.fromarray(MASK),
    "16 bits.png": Image.fromarray(MASK * np.uint16(65535)),
    "rgb.bmp": Image.fromarray(MASK_255).convert("RGB"),
    "red.png": Image.fromarray(np.dstack([MASK_255, 0 * MASK_255, 0 * MASK_255])),
    "lossy.jpg": Image.fromarray(MASK_255),
    "soft.png": Image.fromarray(MASK_255).filter(ImageFilter.GaussianBlur(0.5)),
    "palette.png": make_palette_image(MASK, [0, 0, 0, 128, 0, 0]),
    "reordered palette.png": make_palette_image(~MASK, [255, 255, 255, 0, 0, 0]),
    "black on transparent.png": Image.fromarray(np.dstack([0 * MASK_255] * 3 + [MASK_255])),
}


@pytest.fixture
def scan(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "image.png")
    return read_scan(tmp_path / "image.png")


@pytest.mark.parametrize("name", MASKS)
def test_binary_mask_is_read_from_any_encoding(tmp_path, scan, name):
    MASKS[name].save(tmp_path / name)
    mask = read_mask(tmp_path / name, scan)
    assert len(np.unique(mask)) == 2
    np.testing.assert_array_equal(mask > 0, MASK)


def test_multiclass_mask_is_not_thresholded(tmp_path, scan):
    classes = np.broadcast_to(np.arange(80) // 10, (60, 80)).astype(np.uint8)
    Image.fromarray(classes * 35).save(tmp_path / "gray.png")
    make_palette_image(classes, [255] * 3 + list(range(1, 22))).save(tmp_path / "palette.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "gray.png", scan), classes * 35)
    np.testing.assert_array_equal(read_mask(tmp_path / "palette.png", scan), classes)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("m.png", MASK_255.T, "mask size 80 x 60 differs"),
        ("m.png", IMAGE, "distinct values that form no regions"),
        ("m.tif", (MASK * 0.5).astype(np.float32), "fractional values"),
        ("m.jpg", np.maximum(MASK_255, np.uint8(128) * (np.arange(80) < 9)), "save masks as PNG"),
    ],
)
def test_invalid_mask_is_rejected(tmp_path, scan, name, values, message):
    Image.fromarray(values).save(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_mask(tmp_path / name, scan)


def test_reoriented_mask_is_aligned_and_shifted_mask_is_rejected(tmp_path):
    volume = nibabel.Nifti1Image(VOXELS % 7, np.diag([1, 2, 3, 1]))
    volume.to_filename(tmp_path / "image.nii")
    volume.as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(tmp_path / "reoriented.nii")
    nibabel.Nifti1Image(VOXELS % 7, volume.affine + np.eye(4, k=3)).to_filename(tmp_path / "shifted.nii")
    scan = read_scan(tmp_path / "image.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "reoriented.nii", scan), VOXELS % 7)
    with pytest.raises(InputError, match=r"shifted.nii: mask is offset by up to 1.0 voxels"):
        read_mask(tmp_path / "shifted.nii", scan)


@pytest.mark.parametrize(("thickness", "gap"), [(4, 3), (1, 3), (2, 0)])
def test_thin_gray_classes_are_kept(tmp_path, scan, thickness, gap):
    mask = np.zeros(MASK.shape, np.uint8)
    for index in range(5):
        mask[3 + (thickness + gap) * index :][:thickness, 3:40] = 51 * (index + 1)
    Image.fromarray(mask).save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", scan), mask)


def test_jpeg_noise_saved_as_png_is_thresholded(tmp_path, scan):
    Image.fromarray(MASK_255).save(tmp_path / "mask.jpg")
    with Image.open(tmp_path / "mask.jpg") as image:
        image.save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", scan), MASK_255)


@pytest.mark.parametrize("values", [MASK, MASK * np.uint8(3), MASK * np.uint16(300)], ids=["1", "8", "16"])
def test_min_is_white_tiff_keeps_its_stored_values(tmp_path, scan, values):
    tifffile.imwrite(tmp_path / "mask.tif", values, photometric="miniswhite")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.tif", scan), MASK_255 if values is MASK else values)


@pytest.mark.parametrize("channels", [[0, 1, 2], [1, 2], [0, 1, 2, 3], [1, 2, 3], [1, 2, 0]], ids=str)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_one_hot_volume_is_read_with_or_without_background_channel(tmp_path, channels, dtype):
    classes = np.pad(VOXELS % (max(channels) + 1), 1)
    nibabel.Nifti1Image(classes, np.eye(4)).to_filename(tmp_path / "image.nii")
    nibabel.Nifti1Image((classes[..., None] == channels).astype(dtype), np.eye(4)).to_filename(tmp_path / "mask.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii", read_scan(tmp_path / "image.nii")), classes)


@pytest.mark.parametrize("class_count", [2, 3, 5])
def test_one_hot_tiff_is_read_from_pages_or_samples(tmp_path, scan, class_count):
    classes = MASK * (np.arange(80) % (class_count - 1) + 1)
    one_hot = (classes == np.arange(class_count)[:, None, None]).astype(np.uint8)
    for planes in (None, "separate"):
        tifffile.imwrite(tmp_path / "mask.tif", one_hot, photometric="minisblack", planarconfig=planes)
        np.testing.assert_array_equal(read_mask(tmp_path / "mask.tif", scan), classes)


def test_list_of_files_is_read_as_their_union(tmp_path, scan):
    is_left = np.arange(80) < np.nonzero(MASK)[1].mean()
    Image.fromarray(MASK & is_left).save(tmp_path / "a.png")
    Image.fromarray((MASK & ~is_left).astype(np.uint8)).save(tmp_path / "b.png")
    np.testing.assert_array_equal(read_mask([tmp_path / "a.png", tmp_path / "b.png"], scan), MASK_255)
