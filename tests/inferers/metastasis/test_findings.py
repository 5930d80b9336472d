import numpy as np
import pytest

from monai_ext.data import SlideHeatmap
from monai_ext.inferers import SlideAnalysis


def test_crf_does_not_raise_lesion_scores():
    tumor = np.full((40, 40), 0.05, np.float32)
    tumor[10:30, 10:30] = 0.85
    heatmap = SlideHeatmap(tumor, tumor > 0, np.full(2, 16.0), np.full(2, 0.97), (640, 640))
    findings = SlideAnalysis(crf={"smoothness_weight": 5.0})({"heatmap": heatmap})["findings"]["with_crf"]
    assert findings.heatmap.tumor[20, 20] > 0.99
    assert (findings.probability, findings.slide_class) == (pytest.approx(0.85), "negative")


def test_crf_removes_isolated_cells_and_keeps_confident_micrometastasis():
    tumor = np.full((80, 80), 0.05, np.float32)
    tumor[10:25, 30:33], tumor[60, 60] = 0.95, 0.7
    heatmap = SlideHeatmap(tumor, tumor > 0, np.full(2, 16.0), np.full(2, 0.97), (1280, 1280))
    findings = SlideAnalysis(crf={"smoothness_weight": 10.0, "sigma": 6.0})({"heatmap": heatmap})["findings"]
    assert [len(findings[name].candidates) for name in ("without_crf", "with_crf")] == [2, 1]
    assert findings["with_crf"].slide_class == findings["without_crf"].slide_class == "micro"
