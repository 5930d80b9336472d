import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.data import open_slide
from monai_ext.data.readers.slides.resolution import read_image_mpp

PIXELS = np.full((8, 12, 3), 200, np.uint8)
NANOMETERS = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (4e4, 2e4), "resolutionunit": "CENTIMETER"}, (0.5, 0.25)),
        ({"resolution": (101_600, 50_800), "resolutionunit": "INCH"}, (0.5, 0.25)),
        ({"resolution": (4, 2), "imagej": True, "metadata": {"unit": "micron"}}, (0.5, 0.25)),
        ({"resolution": (4, 2), "imagej": True, "metadata": {"unit": "\\u00B5m"}}, (0.5, 0.25)),
        ({"ome": True, "metadata": NANOMETERS, "resolution": (72, 72)}, (0.5, 0.25)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeXUnit": "µm"}}, (0.25, 0.25)),
        ({"description": "Aperio Image Library|AppMag = 20|MPP = 0.4990", "metadata": None}, (0.499, 0.499)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 1, "PhysicalSizeXUnit": "pixel"}}, None),
        ({"resolution": (300, 300), "resolutionunit": "INCH"}, None),
        ({"resolution": (4, 2), "resolutionunit": "NONE"}, None),
        ({}, None),
    ],
)
def test_tiff_states_mpp(tmp_path, options, expected):
    tifffile.imwrite(path := tmp_path / "a.tif", PIXELS, photometric="rgb", **options)
    assert read_image_mpp(path) == open_slide(path).mpp == (expected and pytest.approx(expected))


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp"])
@pytest.mark.parametrize(("dpi", "expected"), [((50_800, 25_400), (1, 0.5)), ((72, 72), None), ((1200, 1200), None)])
def test_print_resolution_is_no_scale(tmp_path, name, dpi, expected):
    Image.fromarray(PIXELS).save(tmp_path / name, dpi=dpi)
    assert read_image_mpp(tmp_path / name) == (expected and pytest.approx(expected, rel=1e-4))
