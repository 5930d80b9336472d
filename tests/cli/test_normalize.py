import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.data import open_slide, write_pyramid
from monai_ext.inferers import make_normalizer, normalize_files, normalize_slide
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import ReinhardNormalize


def test_options_are_passed_to_normalizer(tmp_path):
    """Runs in a subprocess, so that the command's startup and imports are covered."""
    slide, reference, tile = tmp_path / "slide.tif", tmp_path / "reference.png", histology_phantom(300, lab=2).image
    write_pyramid(slide, (300, 300), lambda *_: tile, quality=None)
    Image.fromarray(np.moveaxis(histology_phantom(64).image, 0, -1)).save(reference)
    arguments = [slide, "-o", tmp_path / "out", "--method", "Reinhard", "--reference", reference, "--lossless"]
    command = [sys.executable, "-X", "importtime", "-m", "monai_ext.cli", "normalize", *arguments]
    process = subprocess.run(command, text=True, capture_output=True, check=True)
    assert "Wrote 1 file " in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert imported & {"numpy", "torch", "monai"} == {"numpy"}
    source = normalize_slide(ReinhardNormalize(reference), slide, tmp_path / "again.tif")
    with open_slide(tmp_path / "out/slide.tif") as result:
        assert np.array_equal(result.read((0, 0), (300, 300)), ReinhardNormalize(reference).apply(tile, source))


@pytest.mark.parametrize("method", ["macenko", "reinhard", "vahadane"])
def test_numpy_methods_write_what_the_transforms_compute(command, tmp_path, method):
    pixels = np.moveaxis(histology_phantom(64, lab=2).image, 0, -1)
    rgba = np.dstack([pixels, np.tile(np.arange(192, 256, dtype=np.uint8), (64, 1))])
    floats = np.where(np.eye(64)[..., None], np.nan, pixels / 255).astype(np.float32)
    images = {"rgb": pixels, "rgba": rgba, "uint16": rgba.astype(np.uint16) * 257, "float": floats}
    (tmp_path / "in").mkdir()
    for name, image in images.items():
        tifffile.imwrite(f"in/{name}.tif", image, photometric="rgb")
    command("normalize", "in", "-o", "out", "--method", method)
    normalizer = make_normalizer(method)
    for name, image in images.items():
        expected = np.moveaxis(normalizer(np.moveaxis(image, -1, 0)), 0, -1)
        np.testing.assert_array_equal(tifffile.imread(f"out/{name}.tif"), expected, strict=True)
    assert normalize_files(normalizer, "in", "out", resume=True) == []  # both are the same job
