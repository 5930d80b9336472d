import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.data import InputError, is_slide, open_slide, read_metastasis_cases
from monai_ext.phantoms import histology_phantom

IMAGE = histology_phantom((301, 403)).image
PIXELS = np.moveaxis(IMAGE, 0, -1)
SCALE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def write_pyramid(writer, pixels, axes="YXS", metadata=SCALE, **options):
    """Write three levels as SubIFDs, with the sizes rounded down as Bio-Formats does."""
    options = {"tile": (128, 128), "photometric": "rgb" if "S" in axes else "minisblack"} | options
    writer.write(pixels, subifds=2, metadata=metadata and {"axes": axes, **metadata}, **options)
    for step in (2, 4):
        window = tuple(slice(step - 1, None, step) if axis in "YX" else slice(None) for axis in axes)
        writer.write(pixels[window], subfiletype=1, metadata=None, **options)


def write_ome(path, *arguments, **options):
    with tifffile.TiffWriter(path, ome=True, bigtiff=True, byteorder=">") as writer:
        write_pyramid(writer, *arguments, **options)
    return path


def assert_slide_equals_phantom(path, tolerance=0):
    assert is_slide(path)
    with open_slide(path) as slide:
        assert slide.mpp == (0.5, 0.5)
        assert slide.levels == [((301, 403), 1), ((150, 201), 2), ((75, 100), 4)]
        assert np.abs(slide.read((100, 120), (201, 283)).astype(int) - IMAGE[:, 100:, 120:]).mean() <= tolerance
        assert np.abs(slide.read((0, 0), (75, 100), 2).astype(int) - IMAGE[:, 3::4, 3::4]).mean() <= 4 * tolerance


@pytest.mark.parametrize(
    ("pixels", "axes", "options", "tolerance"),
    [
        (PIXELS, "YXS", {"compression": "jpeg"}, 3),
        (PIXELS, "YXS", {"compression": 33003}, 0),  # Bio-Formats' JPEG-2000, which is RGB unlike Aperio's
        (PIXELS, "YXS", {"compression": "zlib", "tile": None, "rowsperstrip": 7}, 0),
        (IMAGE, "SYX", {"compression": "lzw", "planarconfig": "separate"}, 0),
        (IMAGE, "SYX", {"compression": "jpeg", "planarconfig": "separate"}, 3),
        (IMAGE, "CYX", {"compression": "lzw"}, 0),
        (IMAGE[::-1], "CYX", {"metadata": SCALE | {"Channel": {"Name": ["Blue", "Green", "Red"]}}}, 0),
        (IMAGE[::-1], "CYX", {"metadata": SCALE | {"Channel": {"Color": [65535, 16711935, -16776961]}}}, 0),
        (np.stack([IMAGE // 2, IMAGE, IMAGE // 3]), "ZCYX", {}, 0),
        (np.uint16(PIXELS * (4095 / 255) + 0.5), "YXS", {"metadata": SCALE | {"SignificantBits": 12}}, 0),
        (np.uint16(IMAGE * (4095 / 255) + 0.5), "CYX", {}, 0),
        (PIXELS * np.uint16(257), "YXS", {}, 0),
    ],
)
def test_ome_pyramid_is_read(tmp_path, pixels, axes, options, tolerance):
    assert_slide_equals_phantom(write_ome(tmp_path / "a.ome.tif", pixels, axes, **options), tolerance)


def test_subifd_pyramid_is_read_without_ome_xml(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.btf", bigtiff=True) as writer:
        write_pyramid(writer, PIXELS, metadata=None, compression="zstd", resolution=(2e4, 2e4), resolutionunit=3)
    assert_slide_equals_phantom(tmp_path / "a.btf")


def test_label_and_macro_images_are_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as writer:
        writer.write(np.zeros((500, 500, 3), np.uint8), metadata={"Name": "label image"})
        write_pyramid(writer, PIXELS)
        writer.write(np.zeros((40, 120, 3), np.uint8))
    assert_slide_equals_phantom(tmp_path / "a.ome.tif")


def test_flattened_pyramid_is_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.btf", ome=True) as writer:
        for step in (1, 2, 4):
            level = PIXELS[step - 1 :: step, step - 1 :: step]
            writer.write(level, tile=(128, 128), metadata=dict(SCALE) if step == 1 else {})
    assert_slide_equals_phantom(tmp_path / "a.ome.btf")


def test_qptiff_is_read(tmp_path):
    options = {"software": "PerkinElmer-QPI", "metadata": None, "resolution": (2e4, 2e4), "resolutionunit": 3}
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as writer:
        for image_type, pixels, tile in [
            ("FullResolution", PIXELS, (128, 128)),
            ("Thumbnail", PIXELS[::9, ::9], None),
            ("ReducedResolution", PIXELS[1::2, 1::2], (128, 128)),
            ("ReducedResolution", PIXELS[3::4, 3::4], None),
            ("Overview", PIXELS[:100] // 2, None),
            ("Label", PIXELS[:90, :90] // 2, None),
        ]:
            root = "PerkinElmer-QPI-ImageDescription"
            writer.write(
                pixels, tile=tile, description=f"<{root}><ImageType>{image_type}</ImageType></{root}>", **options
            )
    assert_slide_equals_phantom(tmp_path / "a.qptiff")


def test_omitted_tile_is_white(tmp_path):
    tiles = iter([PIXELS[:128, :128].copy(), None])
    tifffile.imwrite(tmp_path / "a.ome.btf", tiles, shape=(128, 256, 3), dtype=np.uint8, tile=(128, 128))
    assert (open_slide(tmp_path / "a.ome.btf").read((0, 128), (128, 128)) == 255).all()


def test_scenes_form_one_slide_that_accepts_no_annotation(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif", ome=True) as writer:
        write_pyramid(writer, PIXELS[:150, :201])
        write_pyramid(writer, PIXELS)
    with open_slide(path) as slide:
        assert (slide.scene_corners, slide.shape, slide.mpp) == ([(0, 0), (0, 2204)], (301, 2607), (0.5, 0.5))
        expected = np.full((3, 301, 2607), 255)
        expected[:, :150, :201], expected[..., 2204:] = IMAGE[:, :150, :201], IMAGE
        np.testing.assert_array_equal(slide.read((0, 0), slide.shape), expected)
        np.testing.assert_array_equal(slide.read((0, 2204), (75, 100), 2), IMAGE[:, 3::4, 3::4])
    (tmp_path / "a.geojson").touch()
    with pytest.raises(InputError, match=r"a\.geojson: may belong to any of the 2 scenes"):
        read_metastasis_cases(tmp_path)


def test_scenes_of_different_scales_are_rejected(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as writer:
        write_pyramid(writer, PIXELS)
        write_pyramid(writer, PIXELS, metadata=dict.fromkeys(SCALE, 1.0))
    with pytest.raises(InputError, match="scenes differ in µm per pixel"):
        open_slide(tmp_path / "a.ome.tif")


@pytest.mark.parametrize(
    ("pixels", "axes", "metadata", "cause"),
    [
        (IMAGE, "CYX", {"Channel": {"Name": ["DAPI", "CD8", "CD3"]}}, "fluorescence"),
        (IMAGE[0], "YX", SCALE, "grayscale"),
        (IMAGE, "ZYX", SCALE, "grayscale"),
        (np.stack([PIXELS] * 2), "TYXS", SCALE, "axes TYXS"),
    ],
)
def test_other_images_are_rejected(tmp_path, pixels, axes, metadata, cause):
    with pytest.raises(InputError, match=f"a.ome.tif: .*{cause}"):
        open_slide(write_ome(tmp_path / "a.ome.tif", pixels, axes, metadata))


def test_truncated_pyramid_is_rejected(tmp_path):
    path = tmp_path / "a.btf"
    with tifffile.TiffWriter(path) as writer:
        write_pyramid(writer, PIXELS, metadata=None)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        open_slide(path)


@pytest.mark.parametrize("backend", [None, "tifffile"])
def test_qupath_export_matches_its_jpeg_stream(real_data, backend):
    path = real_data / "formats/qupath/OS-1-detail.ome.tif"
    with tifffile.TiffFile(path) as file:
        stream = path.read_bytes()[file.pages.first.dataoffsets[0] :][: file.pages.first.databytecounts[0]]
    with open_slide(path, backend) as slide:
        assert slide.mpp == pytest.approx((0.2271024, 0.2270972))
        actual = np.moveaxis(slide.read((0, 0), (512, 512)), 0, -1)
    assert np.array_equal(actual, Image.open(io.BytesIO(stream)))
