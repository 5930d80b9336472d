import numpy as np
import pytest
from scipy import special

from monai_ext.data import SlideHeatmap
from monai_ext.inferers import SlideAnalysis
from monai_ext.phantoms import slide_phantom
from tests.slide_files import write_slide


def find_lesion(path, radius, refine_boundaries=True):
    """Analyze a heatmap whose disc is 50 px wider than `radius`, as a patch classifier's is."""
    distances = np.hypot(*((np.indices((32, 32)) + 0.5) * 16 - 256))
    tumor = special.expit(np.clip((radius + 50 - distances) / 12, -4, 5)).astype(np.float32)
    heatmap = SlideHeatmap(tumor, tumor > 0, np.full(2, 16.0), np.ones(2), (512, 512))
    item = SlideAnalysis(refine_boundaries=refine_boundaries)({"image": path, "heatmap": heatmap})
    (lesion,) = item["findings"]["without_crf"].lesions
    return lesion, heatmap


@pytest.mark.parametrize("radius", [50, 85, 130])
def test_refined_diameter_and_polygon_match_disc(tmp_path, radius):
    pixels, is_disc = slide_phantom((512, 512)), np.hypot(*(np.indices((512, 512)) - 256)) < radius
    path = write_slide(tmp_path / "a.tif", np.where(is_disc, pixels // 2 + 100, pixels))
    assert find_lesion(path, radius, False)[0].diameter_mm > (2 * radius + 80) / 1000
    lesion, heatmap = find_lesion(path, radius)
    assert lesion.diameter_mm == pytest.approx(2 * radius / 1000, abs=0.03)
    polygon = lesion.outline(heatmap)
    assert polygon.area == pytest.approx(lesion.area_mm2 * 1e6)
    assert polygon.centroid.coords[0] == pytest.approx((256, 256), abs=8)


def test_lesion_without_contrast_follows_heatmap(tmp_path):
    path = write_slide(tmp_path / "a.tif", np.full((3, 512, 512), 150, np.uint8))
    assert find_lesion(path, 100)[0].diameter_mm == pytest.approx(0.25, abs=0.02)
