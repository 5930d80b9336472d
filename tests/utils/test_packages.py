import sys

import monai.bundle
import pytest

from monai_ext.bundle import find_bundle
from monai_ext.data import find_input_error

BUNDLE = "slide_classification_mil"


@pytest.fixture(autouse=True)
def _hide_h5py(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)


@pytest.mark.parametrize(
    "arguments",
    [
        ["embed", "slide.svs", "--encoder", "unknown"],
        ["demo", BUNDLE],
        *([name, BUNDLE, "table.csv"] for name in ("train", "crossval", "infer", "evaluate")),
    ],
    ids=lambda arguments: arguments[0],
)
def test_missing_h5py_is_reported_before_any_work(arguments, command, tmp_path):
    (line,) = command(*arguments, "-o", "out", code=1).splitlines()
    assert "requires the package h5py" in line
    assert not list(tmp_path.iterdir())


def test_missing_h5py_is_reported_under_monai(tmp_path):
    config_file = str(find_bundle(BUNDLE) / "configs/train.json")
    with pytest.raises(RuntimeError) as error:
        monai.bundle.run(config_file=config_file, logging_file=False, dataset_dir=str(tmp_path))
    assert "requires the package h5py" in str(find_input_error(error.value))
