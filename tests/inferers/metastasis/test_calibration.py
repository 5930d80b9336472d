import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext.bundle import find_bundle, load_network
from monai_ext.inferers import PatchCalibration, SlideHeatmapInferer, load_patch_calibration
from tests.slide_files import write_slide

BUNDLE = "lymph_node_metastasis_wsi"


@pytest.mark.parametrize("class_count", [2, 4])
def test_temperature_undoes_overconfidence(class_count):
    generator, calibration = torch.Generator().manual_seed(0), PatchCalibration()
    logits = 1.5 * torch.randn(4000, class_count, generator=generator)
    calibration.fit_temperature(2.5 * logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0])
    assert calibration.temperature == pytest.approx(2.5, rel=0.1)


def test_few_correct_predictions_stay_confident():
    (calibration := PatchCalibration()).fit_temperature(4 * torch.eye(3), torch.arange(3))
    assert 0.9 < calibration.temperature <= 1


def test_shipped_calibration_rejects_skin_and_accepts_other_centers(real_data, tmp_path):
    inferer = SlideHeatmapInferer(0.97, calibration=load_patch_calibration(find_bundle(BUNDLE)))
    network, directory = load_network(BUNDLE), real_data / "pathology"
    # One block suffices for the check, and saves most of the time.
    skin = inferer(directory / "slides/cmu-1-small-region.svs", network, max_pixels=200_000)
    assert skin.rejection.startswith("out of distribution")
    for path in sorted((directory / "camelyon-centres").glob("centre_[14]*")):
        pixels = np.moveaxis(np.asarray(Image.open(path).reduce(4)), -1, 0)
        assert inferer(write_slide(tmp_path / f"{path.stem}.tif", pixels), network).rejection is None
