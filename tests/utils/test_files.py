import csv
import json

import pytest

from monai_ext.data import atomic_write, write_csv, write_json


def test_failed_write_keeps_original_and_removes_temporary_file(tmp_path):
    path = tmp_path / "a.nii.gz"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as partial:
        assert partial.name.endswith(".nii.gz")
        partial.write_text("ne")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.nii.gz", "old")]


def test_csv_escapes_formulas_but_not_numbers(tmp_path):
    write_csv(tmp_path / "a.csv", [{"name": "=1+1", "x": -1.5, "y": float("nan")}, {"name": "@a,b", "z": 2}])
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows == [["name", "x", "y", "z"], ["'=1+1", "-1.5", "", ""], ["'@a,b", "", "", "2"]]


def test_json_writes_nan_as_null(tmp_path):
    write_json(tmp_path / "a.json", {"x": [float("nan"), 1]})
    assert json.loads((tmp_path / "a.json").read_text()) == {"x": [None, 1]}
