import csv

import numpy as np
import pytest

from monai_ext.data import InputError
from monai_ext.handlers.prediction_table import PredictionTable

CASES = [{"image": name} for name in ("=a,1.png", 'b "é".imzML', "c\n.png")]
CLASSES = ["@normal", "tumor, grade 2"]


def add_rows(table, index):
    coordinates = np.array([[1, 2], [3, 4]]) if index == 1 else None
    probabilities = [[0.25, 0.75], [np.nan, np.nan]] if index == 1 else [[1.0, 0.0]]
    table.add(CASES[index]["image"], np.array(probabilities), coordinates)


def assert_table_is_complete(directory):
    with (directory / "predictions.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["image", "x", "y", "prediction", "probability_@normal", "probability_tumor, grade 2"],
            ["'=a,1.png", "", "", "'@normal", "1", "0"],
            ['b "é".imzML', "1", "2", "tumor, grade 2", "0.25", "0.75"],
            ['b "é".imzML', "3", "4", "", "", ""],
            ["c\n.png", "", "", "'@normal", "1", "0"],
        ]
    assert [path.name for path in directory.iterdir()] == ["predictions.csv"]


def test_rows_from_several_processes_are_in_input_order(tmp_path):
    tables = [PredictionTable(tmp_path, CASES, CLASSES) for _ in range(2)]
    for index in (2, 1, 0):
        add_rows(tables[index % 2], index)
    tables[0].finish()
    assert_table_is_complete(tmp_path)
    assert PredictionTable(tmp_path, CASES, CLASSES, resume=True).pending() == []
    with pytest.raises(InputError, match="--resume"):
        PredictionTable(tmp_path, CASES, CLASSES).pending()
    with pytest.raises(InputError, match="no column 'probability_other'"):
        PredictionTable(tmp_path, CASES, ["other", "classes"], resume=True).pending()


@pytest.mark.parametrize("lost_bytes", [0, 1, 40])
def test_interruption_loses_only_current_input(tmp_path, lost_bytes):
    first, interrupted, resumed = (PredictionTable(tmp_path, CASES, CLASSES, resume=True) for _ in range(3))
    add_rows(first, 0), first.finish()
    add_rows(interrupted, 1), add_rows(interrupted, 2)
    (journal,) = tmp_path.glob(".rows/*")
    journal.write_bytes(journal.read_bytes()[: -lost_bytes or None])
    assert resumed.pending() == CASES[2:]
    add_rows(resumed, 2), resumed.finish()
    assert_table_is_complete(tmp_path)
