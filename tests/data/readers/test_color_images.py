import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from monai_ext.data import open_slide, write_pyramid
from monai_ext.data.readers.slides.resolution import read_image_mpp
from monai_ext.inferers import make_normalizer, normalize_files
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import LoadRGB

IMAGE = histology_phantom((128, 128), lab=1).image
PIXELS = np.ascontiguousarray(IMAGE.transpose(1, 2, 0))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
MAX_SAMPLE_VALUE = {"extratags": [(281, "H", 3, (4095,) * 3, False)]}


def convert_pixels(pixels, bit_count):
    return (pixels * ((2**bit_count - 1) / 255)).round().astype(np.uint16)


@pytest.mark.parametrize(
    ("bit_count", "divisor", "options"),
    [
        (12, 5, MAX_SAMPLE_VALUE),
        (12, 5, {"ome": True, "metadata": {"SignificantBits": 12}}),
        (12, 5, {"bitspersample": 12}),
        (16, 1, MAX_SAMPLE_VALUE),
        (16, 3, {}),
        (14, 1, {}),
        (12, 1, {}),
        (10, 1, {}),
    ],
)
def test_bit_depth_is_declared_or_inferred(tmp_path, bit_count, divisor, options):
    tifffile.imwrite(path := tmp_path / "a.tif", convert_pixels(PIXELS // divisor, bit_count), **options)
    np.testing.assert_array_equal(LoadRGB()(path), IMAGE // divisor)
    np.testing.assert_array_equal(open_slide(path).read((0, 0), (128, 128)), IMAGE // divisor)


def test_12_bit_tile_is_normalized_like_8_bit_tile(tmp_path):
    tifffile.imwrite(tmp_path / "8.tif", PIXELS)
    tifffile.imwrite(tmp_path / "12.tif", convert_pixels(PIXELS, 12), **MAX_SAMPLE_VALUE)
    (tmp_path / "untagged.png").write_bytes(imagecodecs.png_encode(convert_pixels(PIXELS, 12)))
    normalize_files(make_normalizer("macenko"), tmp_path, output := tmp_path / "output")
    for name in ("12.tif", "untagged.png"):
        assert np.abs(imagecodecs.imread(output / name) * (255 / 4095) - tifffile.imread(output / "8.tif")).mean() < 1
    with tifffile.TiffFile(output / "12.tif") as file:
        assert file.pages.first.tags["MaxSampleValue"].value == (4095,) * 3


def test_normalized_tiles_and_slides_keep_profile_and_scale(tmp_path):
    for suffix in ("png", "jpg", "webp", "tif"):
        Image.fromarray(PIXELS).save(tmp_path / f"{suffix}.{suffix}", icc_profile=PROFILE, dpi=(50_800, 50_800))
    metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(tmp_path / "ome.ome.btf", PIXELS, iccprofile=PROFILE, metadata=metadata)
    tifffile.imwrite(tmp_path / "tile.ome.tif", PIXELS, iccprofile=PROFILE, metadata=metadata)
    image = np.tile(IMAGE, (1, 1, 3))
    for quality in (None, 90):
        write_pyramid(tmp_path / f"{quality}.tif", (128, 384), lambda *_: image, (0.5, 0.5), quality, None, PROFILE)
    written = normalize_files(make_normalizer("reinhard"), tmp_path, tmp_path / "output")
    assert len(written) == 8
    for path in written:
        with Image.open(path) as actual:
            assert actual.info["icc_profile"] == PROFILE, path
        assert path.suffix == ".webp" or read_image_mpp(path) == pytest.approx((0.5, 0.5)), path
