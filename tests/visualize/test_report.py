import re

import numpy as np
from matplotlib.figure import Figure

from monai_ext.visualize import Report, best_median_worst


def test_report_escapes_text_and_has_no_external_resources(tmp_path):
    text = '<script src="x">'
    figures, tables = {text: Figure(figsize=(1, 1))}, {text: [{text: text, "x": float("nan")}]}
    Report(text, [text], {text: 0.5}, {text: (0.25, 0.75)}, {text: text}, figures, tables).write(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page
    assert "0.250 to 0.750" in page
    assert "n/a" in page
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"]


def test_best_median_worst_skips_nan_rows():
    quality = np.array([0.5, np.nan, 0.9, 0.0, 0.7, 0.2])
    assert best_median_worst(quality) == {2: "best", 0: "median", 3: "worst"}
