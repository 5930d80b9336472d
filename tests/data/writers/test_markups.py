import json
import re

import numpy as np

from monai_ext.data.writers.markups import write_needle_markups
from monai_ext.ops import Needle


def test_needles_are_written_as_lines_and_curves_in_lps(tmp_path):
    entry, tip = np.array([1.0, 2, 3]), np.array([21.0, 2, 3])
    needles = [Needle(entry, tip, 1.0), Needle(entry, tip, 1.0, np.array([0, 1.0, 0]), tip_certain=False)]
    write_needle_markups(tmp_path / "a.mrk.json", needles)
    content = json.loads((tmp_path / "a.mrk.json").read_text())
    line, curve = content["markups"]
    assert re.fullmatch(r".*markups-schema-v1\.[0-9]+\.[0-9]+\.json#", content["@schema"])
    assert (line["type"], curve["type"], line["coordinateSystem"]) == ("Line", "Curve", "LPS")
    assert [point["position"] for point in line["controlPoints"]] == [[-1, -2, 3], [-21, -2, 3]]
    assert curve["controlPoints"][2]["position"] == [-11, -3, 3]
    assert [markup["controlPoints"][-1]["label"] for markup in (line, curve)] == ["tip", "tip (uncertain)"]


def test_file_without_needles_has_one_empty_markup(tmp_path):
    write_needle_markups(tmp_path / "a.mrk.json", [])
    assert [markup["controlPoints"] for markup in json.loads((tmp_path / "a.mrk.json").read_text())["markups"]] == [[]]
