from functools import partial

import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.data import InputError, open_slide
from monai_ext.data.readers.slides import jpeg_tiles
from monai_ext.phantoms import histology_phantom
from tests.slide_files import write_slide

IMAGE = histology_phantom((600, 800)).image
PIXELS = np.ascontiguousarray(np.moveaxis(IMAGE, 0, -1))


write_phantom = partial(write_slide, pixels=IMAGE, mpp=(0.5, 0.5))


@pytest.fixture
def glymur():
    module = pytest.importorskip("glymur")
    if module.version.openjpeg_version == "0.0.0":
        pytest.skip("libopenjp2 is not installed")
    return module


@pytest.fixture(params=["tiles", "cucim"])
def backend(request):
    if request.param == "cucim" and not jpeg_tiles.can_import_cucim():
        pytest.skip("cuCIM is not installed, or cannot be imported on this kernel")
    return request.param


def test_tile_backends_match_openslide_at_every_level(tmp_path, backend):
    path = write_phantom(tmp_path / "slide.tif", quality=90)
    with open_slide(path, backend) as fast, open_slide(path, "openslide") as reference:
        assert type(open_slide(path)) is not type(reference)
        assert (fast.levels, fast.mpp) == (reference.levels, reference.mpp)
        for level in range(len(reference.levels)):
            for corner in [(0, 0), (-20, 151), (101, 33), (5000, 0)]:
                assert np.array_equal(*(slide.read_level(corner, (130, 170), level) for slide in (fast, reference)))


def test_tile_backends_match_openslide_on_real_svs(real_data, backend):
    path = real_data / "pathology/slides/cmu-1-small-region.svs"
    assert np.array_equal(*(open_slide(path, name).read((900, 1001), (500, 500)) for name in (backend, "openslide")))


def test_tiff_unsupported_by_cucim_is_read(tmp_path):
    for step in (1, 2):
        options = {"compression": "zlib", "predictor": True, "subfiletype": step - 1, "append": True}
        tifffile.imwrite(tmp_path / "slide.tif", PIXELS[::step, ::step], tile=(256, 256), **options)
    assert np.array_equal(open_slide(tmp_path / "slide.tif").read((0, 0), (600, 800)), IMAGE)


@pytest.mark.parametrize("size", [None, b"\xf0\x00\xf0\x00", b"\x00\x10\x00\x10"], ids=["zeros", "huge", "small"])
def test_corrupt_tile_is_rejected(tmp_path, backend, size):
    path = write_phantom(tmp_path / "bad.tif", quality=90)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        start = tiff.pages[0].dataoffsets[5]
        file.seek(path.read_bytes().index(b"\xff\xc0", start) + 5 if size else start)
        file.write(size or bytes(2000))
    for name in (backend, "openslide"):
        with pytest.raises(InputError, match=r"bad\.tif: cannot be read"):
            open_slide(path, name).read((0, 0), (600, 800))


def test_jp2_matches_equivalent_tiff(tmp_path, glymur):
    glymur.Jp2k(tmp_path / "slide.jp2", data=PIXELS, numres=3, tilesize=(256, 256), capture_resolution=[2e6, 2e6])
    with open_slide(tmp_path / "slide.jp2") as jp2, open_slide(write_phantom(tmp_path / "slide.tif")) as tiff:
        assert (jp2.levels, jp2.mpp) == (tiff.levels, tiff.mpp)
        assert np.array_equal(*(slide.read((-9, 701), (300, 300)) for slide in (jp2, tiff)))
        # A wavelet level is sharper than a block average, and shifted by half a pixel.
        coarse = [slide.read((100, 200), (200, 200), 1).ravel() for slide in (jp2, tiff)]
        assert np.corrcoef(*coarse)[0, 1] > 0.95


def test_missing_openjpeg_error_names_package(tmp_path, glymur, monkeypatch):
    glymur.Jp2k(tmp_path / "slide.jp2", data=PIXELS[:64, :64])
    monkeypatch.setattr(glymur.version, "openjpeg_version", "0.0.0")
    with pytest.raises(InputError, match="libopenjp2"):
        open_slide(tmp_path / "slide.jp2")


def test_image_opens_as_slide_with_white_transparency(tmp_path):
    Image.fromarray(np.dstack([PIXELS, np.tile(np.uint8([255, 0]).repeat(400), (600, 1))])).save(tmp_path / "a.png")
    region = open_slide(tmp_path / "a.png").read((0, 0), (600, 800))
    assert np.array_equal(region[..., :400], IMAGE[..., :400])
    assert (region[..., 400:] == 255).all()


def test_cucim_is_not_imported_without_the_kernel_module_list(tmp_path, monkeypatch):
    monkeypatch.setattr(jpeg_tiles, "find_spec", lambda name: object())
    monkeypatch.setattr(jpeg_tiles, "KERNEL_MODULE_LIST", tmp_path / "missing")
    path = tmp_path / "slide.tif"
    tifffile.imwrite(path, np.zeros((512, 512, 3), np.uint8), tile=(256, 256), compression="jpeg", metadata=None)
    tifffile.imwrite(
        path,
        np.zeros((256, 256, 3), np.uint8),
        tile=(256, 256),
        compression="jpeg",
        metadata=None,
        append=True,
        subfiletype=1,
    )
    with open_slide(path) as slide:
        assert type(slide) is jpeg_tiles.JPEGTilesFile
    with pytest.raises(InputError, match="backend 'cucim' requires"):
        open_slide(path, "cucim")
