import json
from pathlib import Path

import numpy as np
import pytest

from monai_ext.metrics.stain.comparison import score_normalizers, summarize_labs, summarize_methods
from monai_ext.phantoms import histology_phantom, write_stain_phantoms


def test_background_change_is_measured_on_background_only():
    phantom = histology_phantom(64, glass_fraction=0.4)
    normalizers = {
        "tint": lambda image: image - np.uint8(5),
        "tissue": lambda image: image // (1 + phantom.tissue).astype(np.uint8),
    }
    rows = score_normalizers(phantom.image, normalizers)
    assert [row["max_background_change"] for row in summarize_methods(rows)] == pytest.approx([5, 0], abs=0.5)


def test_variation_is_computed_within_each_lab():
    rows = [
        {"method": "a", "lab": lab, "nmi_nuclei": nmi, "ssim": 1}
        for lab, nmi in zip("xxxyyy", (1, 2, 3, 6, 8, 10), strict=True)
    ]
    assert summarize_labs(rows) == [
        {"method": "a", "statistic": "sd", "mean": 1.5, "lab x": 1, "lab y": 2},
        {"method": "a", "statistic": "cv", "mean": 0.375, "lab x": 0.5, "lab y": 0.25},
    ]


def test_command_scores_methods_and_keeps_previous_results(command):
    data = write_stain_phantoms(Path("tiles"), patients=3)
    arguments = [
        "compare-stains",
        data,
        "-o",
        "out",
        "--reference",
        "tiles/images/phantom00.png",
        "--method",
        "Bejnordi",
    ]
    assert "bejnordi" in command(*arguments)
    before, after = json.loads(Path("out/metrics.json").read_text())["methods"]
    assert after["nuclei_sd"] < 0.7 * before["nuclei_sd"]
    assert before["ssim"] == 1 > after["ssim"]
    assert Path("out/report.html").read_text().count("data:image/png") == 2
    assert "metrics.csv" in command(*arguments, code=1)
    assert "unknown method 'kahn'" in command(*arguments, "--method", "kahn", code=1)
