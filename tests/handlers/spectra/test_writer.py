from pathlib import Path

import numpy as np
import pytest

from monai_ext.data import InputError
from monai_ext.handlers import SpectraWriter

CLASSES = ["stroma", "tumor"]


@pytest.mark.parametrize("directory", ["/data", "/caf\udce9"], ids=["utf8", "latin1"])
def test_resume_protects_only_maps_of_other_inputs(tmp_path, directory):
    case = {"image": Path(directory, "a.imzML"), "name": "a"}
    SpectraWriter(tmp_path, [case], CLASSES).table.add(case["image"], np.array([[0.5, 0.5]]))
    (tmp_path / "a_pred.png").touch()
    assert SpectraWriter(tmp_path, [case], CLASSES, resume=True).pending() == [case]
    with pytest.raises(InputError, match=r"a_pred\.png.*another input with the same name"):
        SpectraWriter(tmp_path, [case | {"image": Path("/other/a.imzML")}], CLASSES, resume=True).pending()
