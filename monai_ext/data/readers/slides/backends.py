"""Slide backends: OpenSlide, glymur for JPEG 2000, and an in-memory one for ordinary images."""

import math
import threading
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from monai_ext.data.readers.color_images import (
    create_uint8_table,
    read_icc_profile,
    read_single_image,
    read_white_level,
)
from monai_ext.data.readers.slides.resolution import read_image_mpp
from monai_ext.data.readers.slides.slide import ArraySlide, Slide, SlideLevel, intersect_region, validate_mpp
from monai_ext.utils.errors import InputError

ALIGNED_BLOCK_SIZE = 256
TILE_CACHE_BYTES = 64 * 2**20


class OpenSlideFile(Slide):
    """A slide decoded by OpenSlide. MONAI's `WSIReader` drops the alpha channel, which leaves unscanned areas black."""

    def __init__(self, path: Path) -> None:
        import openslide

        self._file = file = openslide.OpenSlide(path)
        file.set_cache(_get_tile_cache())
        sizes = zip(file.level_dimensions, file.level_downsamples, strict=True)
        mpp = validate_mpp(*(float(file.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "yx"))
        # ImageCmsProfile.tobytes would re-encode the profile, so take its bytes from a region.
        self.icc_profile = file.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")
        self.origin = (
            int(file.properties.get("openslide.bounds-y", 0)),
            int(file.properties.get("openslide.bounds-x", 0)),
        )
        super().__init__(path, [SlideLevel(size[::-1], downsample) for size, downsample in sizes], mpp)

    def decode(self, location: tuple[int, int], size: tuple[int, int], level: int) -> np.ndarray:
        return np.moveaxis(remove_alpha(np.array(self._file.read_region(location[::-1], level, size[::-1]))), -1, 0)

    def read_level(
        self, corner: tuple[int, int], size: tuple[int, int], level: int, seamless: bool = True
    ) -> np.ndarray:
        if not seamless or self.levels[level].downsample.is_integer():
            return super().read_level(corner, size, level)
        # OpenSlide interpolates at fractional level coordinates, so read aligned blocks to get identical pixels.
        region, block = np.empty((3, *size), np.uint8), (ALIGNED_BLOCK_SIZE, ALIGNED_BLOCK_SIZE)
        bounds = zip(corner, np.add(corner, size).tolist(), strict=True)
        starts = (range(start - start % ALIGNED_BLOCK_SIZE, stop, ALIGNED_BLOCK_SIZE) for start, stop in bounds)
        for top, left in product(*starts):
            if windows := intersect_region((top - corner[0], left - corner[1]), block, size):
                region[:, *windows[1]] = super().read_level((top, left), block, level)[:, *windows[0]]
        return region

    def close(self) -> None:
        self._file.close()


class JPEG2000File(ArraySlide):
    """A ``.jp2`` file, whose wavelet levels serve as the pyramid."""

    def __init__(self, path: Path) -> None:
        import glymur

        if glymur.version.openjpeg_version == "0.0.0":
            raise InputError(f"{path}: .jp2 slides need the OpenJPEG library; install the package libopenjp2-7")
        self._file, self._lock = glymur.Jp2kr(path), threading.Lock()
        height, width, *channels = self._file.shape
        if self._file.dtype != np.uint8 or channels not in ([3], [4]):
            raise InputError(f"{path}: expected an 8-bit RGB(A) image, got {self._file.dtype} {self._file.shape}")
        coding = next(segment for segment in self._file.codestream.segment if segment.marker_id == "COD")
        factors = [2**level for level in range(coding.num_res + 1)]
        levels = [SlideLevel((math.ceil(height / factor), math.ceil(width / factor)), factor) for factor in factors]
        headers = [box for parent in self._file.box if parent.box_id == "jp2h" for box in parent.box]
        boxes = [box for parent in headers if parent.box_id == "res " for box in parent.box if box.box_id == "resc"]
        self.icc_profile = next(
            (box.icc_profile for parent in headers for box in parent.box if box.box_id == "colr"), None
        )
        pixels_per_meter = (boxes[0].vertical_resolution, boxes[0].horizontal_resolution) if boxes else (0, 0)
        mpp = validate_mpp(*(1e6 / count for count in pixels_per_meter)) if all(pixels_per_meter) else None
        super().__init__(path, levels, mpp)

    def read_pixels(self, rows: slice, columns: slice, level: int) -> np.ndarray:
        step = 2**level
        parts = zip((rows, columns), self.shape, strict=True)
        with self._lock:  # glymur stores the read parameters on the file object
            region = self._file[*(slice(part.start * step, min(part.stop * step, side), step) for part, side in parts)]
        return remove_alpha(region)


class InMemorySlide(ArraySlide):
    """An ordinary image, decoded into memory."""

    def __init__(self, path: Path) -> None:
        pixels, self.icc_profile = read_single_image(path), read_icc_profile(path)
        if pixels.dtype == np.uint16:
            pixels = create_uint8_table(read_white_level(path, pixels))[pixels]
        if pixels.dtype != np.uint8 or len(pixels) not in (3, 4):
            raise InputError(f"{path}: expected an 8- to 16-bit RGB(A) image, got {pixels.dtype} {pixels.shape}")
        self._pixels = remove_alpha(np.moveaxis(pixels, 0, -1))
        super().__init__(path, [SlideLevel(pixels.shape[1:], 1.0)], read_image_mpp(path))

    def read_pixels(self, rows: slice, columns: slice, level: int) -> np.ndarray:
        return self._pixels[rows, columns].copy("K")


@cache
def _get_tile_cache() -> Any:
    """Return one tile cache for all slides. By default each gets 32 MB, and training keeps hundreds open."""
    import openslide

    return openslide.OpenSlideCache(TILE_CACHE_BYTES)


def remove_alpha(pixels: np.ndarray) -> np.ndarray:
    """Composite (H, W, 3 or 4) uint8 pixels over a white background, and return RGB."""
    # Alpha is the high byte of a little-endian uint32, whose minimum is faster to compute than a strided one.
    if pixels.shape[-1] == 4 and np.ascontiguousarray(pixels).view("<u4").min(initial=2**32 - 1) >> 24 != 255:
        image = Image.fromarray(pixels)
        pixels = np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))
    return pixels[..., :3]
