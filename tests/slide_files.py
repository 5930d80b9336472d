"""Slide files and annotations that several test modules share."""

import json
import shutil

import numpy as np
import tifffile
from PIL import Image

from monai_ext.data import write_pyramid
from monai_ext.phantoms import slide_phantom

SQUARE = {"type": "Polygon", "coordinates": [[[200, 100], [400, 100], [400, 300], [200, 300], [200, 100]]]}


def write_slide(path, pixels, mpp=(0.97, 0.97), quality=None):
    """Write (3, H, W) `pixels` as a pyramidal TIFF, and return `path`."""

    def read_region(corner, size):
        return pixels[:, corner[0] :, corner[1] :][:, : size[0], : size[1]]

    write_pyramid(path, pixels.shape[1:], read_region, mpp, quality)
    return path


def create_files(directory, *names):
    """Create a slide at 1 µm per pixel for each ``.tif``, a patch for each ``.png``, and otherwise `SQUARE`."""
    first_slide = None
    for path in (directory / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".tif" and first_slide:
            shutil.copy(first_slide, path)
        elif path.suffix == ".tif":
            pixels = np.pad(slide_phantom((400, 600)), [(0, 0), (0, 0), (0, 400)], constant_values=240)
            resolution = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}
            tifffile.imwrite(first_slide := path, np.moveaxis(pixels, 0, -1), tile=(256, 256), **resolution)
        elif path.suffix == ".png":
            Image.new("RGB", (96, 96), "purple").save(path)
        else:
            path.write_text(json.dumps(SQUARE))
    return directory
