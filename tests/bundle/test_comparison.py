import json
import shutil

import pytest

from monai_ext.bundle.split_record import read_split
from monai_ext.data import write_json


def read_results(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_runs_are_compared_on_patients_that_neither_was_trained_on(command, trained_run, phantoms, tmp_path):
    other_run, split = shutil.copytree(trained_run, tmp_path / "other"), read_split(trained_run)
    write_json(other_run / "split.json", split | {"train": split["val"], "val": []})
    config = json.loads((other_run / "configs/evaluate.json").read_text())
    write_json(other_run / "configs/evaluate.json", config | {"use_contour": not config["use_contour"]})

    assert "second minus first" in command("compare", trained_run, other_run, phantoms.parent)
    results, first, second = (read_results(tmp_path / "comparison" / name) for name in ("", "first", "second"))
    assert [row["patient"] for row in results["patients"]] == ["phantom04", "phantom09"]
    assert results["scores"]["dice"] == pytest.approx(second["scores"]["dice"] - first["scores"]["dice"]) != 0
    assert results["intervals"] == {}
    assert "exists already" in command("compare", trained_run, other_run, phantoms, "-o", "comparison", code=1)
    assert "another task" in command("compare", trained_run, "he_stain_gan", phantoms, code=1)
