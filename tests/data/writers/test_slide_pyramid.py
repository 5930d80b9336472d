import tracemalloc

import numpy as np
import openslide
import pytest
import tifffile
from skimage.transform import downscale_local_mean

from monai_ext.data import InputError, write_pyramid


def read_sinusoids(location, size):
    y, x = (np.arange(start, start + length) for start, length in zip(location, size, strict=True))
    rows, columns = (60 * np.sin(y / 37) + 64).astype(np.uint8)[:, None], (60 * np.sin(x / 23) + 64).astype(np.uint8)
    return np.stack([rows + columns, 255 - rows - columns, rows + columns // 2])


@pytest.mark.parametrize(("quality", "tolerance"), [(None, 0), (90, 8)])
def test_pixels_levels_and_mpp_round_trip(tmp_path, quality, tolerance):
    path, shape = tmp_path / "slide.tif", (1032, 2056)
    write_pyramid(path, shape, read_sinusoids, mpp=(0.25, 0.26), quality=quality)
    expected = np.moveaxis(read_sinusoids((0, 0), shape), 0, -1).astype(float)
    assert np.abs(tifffile.imread(path) - expected).max() <= tolerance
    with openslide.OpenSlide(path) as slide:
        assert slide.level_dimensions == ((2056, 1032), (1028, 516), (514, 258), (257, 129), (129, 65))
        assert [float(slide.properties[f"openslide.mpp-{axis}"]) for axis in "yx"] == pytest.approx([0.25, 0.26])
        for level in (0, 1, 2):
            pixels = np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))[..., :3]
            assert np.abs(pixels - downscale_local_mean(expected, (2**level, 2**level, 1))).max() <= tolerance + level


@pytest.mark.parametrize("shape", [(1, 1), (1, 2049), (1025, 3)])
def test_odd_sizes_preserve_all_pixels(tmp_path, shape):
    write_pyramid(tmp_path / "slide.tif", shape, read_sinusoids, quality=None)
    assert np.array_equal(tifffile.imread(tmp_path / "slide.tif"), np.moveaxis(read_sinusoids((0, 0), shape), 0, -1))


def test_peak_memory_is_independent_of_width(tmp_path):
    def measure_peak_memory(width):
        tracemalloc.start()
        write_pyramid(tmp_path / f"{width}.tif", (64, width), read_sinusoids)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(160_000) < measure_peak_memory(20_000) + 0.1 * 3 * 64 * 160_000


def test_read_error_leaves_no_file(tmp_path):
    def read_or_raise(location, size):
        if location[1]:
            raise InputError("corrupt")
        return read_sinusoids(location, size)

    with pytest.raises(InputError, match="corrupt"):
        write_pyramid(tmp_path / "slide.tif", (10, 3000), read_or_raise)
    assert not list(tmp_path.iterdir())
