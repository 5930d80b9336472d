import numpy as np
import pytest
import tifffile
from skimage.transform import downscale_local_mean

from monai_ext.data import InputError, find_tissue, is_slide, open_slide, read_annotation
from monai_ext.phantoms import histology_phantom

PHANTOM = histology_phantom((300, 1100), glass_fraction=0.7)
PIXELS = np.moveaxis(PHANTOM.image, 0, -1)


@pytest.fixture
def path(tmp_path):
    tifffile.imwrite(tmp_path / "slide.tif", PIXELS, tile=(128, 128), resolution=(72, 72), resolutionunit="INCH")
    return tmp_path / "slide.tif"


def test_regions_are_yx_and_padded_with_white(path):
    with open_slide(path) as slide:
        assert slide.shape == (300, 1100)
        region = slide.read((280, 500), (40, 30))
    assert np.array_equal(region[:, :20], PHANTOM.image[:, 280:, 500:530])
    assert (region[:, 20:] == 255).all()


def test_screen_dpi_is_ignored(path):
    with open_slide(path) as slide:
        assert slide.mpp is None


def test_overview_averages_across_blocks(path):
    with open_slide(path) as slide:
        overview, downsample = slide.overview(220)
    assert downsample == 5
    assert np.abs(overview - downscale_local_mean(PHANTOM.image, (1, 5, 5))).max() <= 1


def test_sampled_points_cover_tissue(path):
    with open_slide(path) as slide:
        y, x = find_tissue(slide, 550).spread_points(50).T
    assert PHANTOM.tissue[y, x].mean() > 0.85
    assert np.ptp(x) > 0.6 * np.ptp(np.nonzero(PHANTOM.tissue)[1])


def test_small_tiff_is_slide_only_with_several_levels(path):
    assert not is_slide(path)
    tifffile.imwrite(path, PIXELS[::2, ::2], tile=(128, 128), subfiletype=1, append=True)
    assert is_slide(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "no such file"), (b"", "cannot be read"), (b"II*\0x", "cannot"), (b"II*\0xxxx", "file is truncated")],
)
def test_unreadable_file_error_names_path_and_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.svs").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.svs: {cause}"):
        open_slide(tmp_path / "bad.svs")


@pytest.mark.parametrize(
    ("tags", "cause"), [(["TileWidth"], "limit is 8192"), (["ImageWidth", "ImageLength"], "few tiles")]
)
def test_oversized_header_values_are_rejected(path, tags, cause):
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in tags:
            file.pages.first.tags[tag].overwrite(400_000, dtype="I")
    for read in (open_slide, lambda path: read_annotation(path, (400, 400), (8, 8))):
        with pytest.raises(InputError, match=f"slide.tif: .*{cause}"):
            read(path)


def test_grayscale_slide_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "gray.svs", PIXELS[..., 0], tile=(128, 128))
    with pytest.raises(InputError, match="expected an RGB image"):
        open_slide(tmp_path / "gray.svs")


def test_real_slides_report_mpp_and_exact_downsamples(real_data):
    with open_slide(real_data / "pathology/slides/cmu-1-small-region.svs") as slide:
        assert slide.mpp == (0.499, 0.499)
    with open_slide(real_data / "pathology/slides/tcga-cr-7395-01a-01-ts1.svs") as slide:
        assert slide.mpp is None
        assert slide.levels[1] == ((1783, 2221), pytest.approx(2.0005, abs=1e-4))
        assert [slide.level_for(downsample) for downsample in (0.5, 1.9, 2, 30)] == [0, 0, 1, 1]


def test_overlapping_jpeg_tiles_use_openslide(tmp_path):
    trestle = {"software": "MedScan v3.4", "description": "OverlapsXY=32 32;Objective Power=10", "metadata": None}
    tifffile.imwrite(path := tmp_path / "a.tif", PIXELS, tile=(128, 128), compression="jpeg", **trestle)
    with tifffile.TiffWriter(path, append=True) as file:
        file.write(PIXELS[::2, ::2], tile=(128, 128), compression="jpeg", metadata=None)
    with open_slide(path) as actual, open_slide(path, "openslide") as expected:
        assert expected.shape[1] < PIXELS.shape[1]
        np.testing.assert_array_equal(actual.read((0, 0), (200, 200)), expected.read((0, 0), (200, 200)))
