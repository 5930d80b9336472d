import json
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
from PIL import Image

from monai_ext.cli import deferred_imports
from monai_ext.phantoms import histology_phantom

INFER_THEN_USE_LIBRARIES = """
import contextlib, json, sys
from monai_ext.cli.deferred_imports import DEFERRED_NAMES
from monai_ext.cli.main import main

with contextlib.suppress(SystemExit):
    main(["infer", "lymph_node_metastasis_wsi", "patch.png", "-o", "out"])
imported = sorted(DEFERRED_NAMES.keys() & sys.modules.keys())

import pandas, torch
from ignite.handlers import Checkpoint
from monai import data, networks, transforms

Checkpoint({"network": torch.nn.Linear(1, 1)}, lambda *_: None)._setup_checkpoint()
network = networks.nets.TorchVisionFCModel("squeezenet1_1", in_channels=1000, pool=None, fc_name="classifier")
print(json.dumps({
    "imported": imported,
    "rows": data.CSVDataset(pandas.DataFrame({"age": [40, 50]})).data,
    "largest": transforms.KeepLargestConnectedComponent()(torch.tensor([[[1, 0, 1, 1]]])).tolist(),
    "layer": type(network.features.features[0]).__name__,
}))
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A package ``slow_library`` with a submodule, which is the only deferred module."""
    (tmp_path / "slow_library").mkdir()
    (tmp_path / "slow_library/__init__.py").write_text("VERSION = 3\nclass Table:\n    KIND = 'rows'\n")
    (tmp_path / "slow_library/extra.py").write_text("VALUE = 4\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(deferred_imports, "DEFERRED_NAMES", {"slow_library": ("Table",), "absent_library": ()})
    yield
    for name in ("slow_library", "slow_library.extra"):
        sys.modules.pop(name, None)


def test_proxies_import_the_module_on_first_use(library):
    with deferred_imports.defer_optional_imports():
        import slow_library
        from slow_library import Table

        with pytest.raises(ModuleNotFoundError):
            import absent_library  # noqa: F401
    assert "slow_library" not in sys.modules
    assert (slow_library.VERSION, Table.KIND) == (3, "rows")
    assert type(sys.modules["slow_library"]) is ModuleType
    assert type(Table()) is sys.modules["slow_library"].Table
    assert isinstance(Table(), Table)
    assert not isinstance(3, Table)


def test_unlisted_submodule_is_imported_normally(library):
    with deferred_imports.defer_optional_imports():
        from slow_library.extra import VALUE
    assert VALUE == sys.modules["slow_library"].extra.VALUE == 4


@pytest.mark.slow
def test_infer_imports_no_deferred_library_and_monai_can_still_use_them(tmp_path):
    Image.fromarray(np.moveaxis(histology_phantom(96).image, 0, -1)).save(tmp_path / "patch.png")
    output = subprocess.check_output([sys.executable, "-c", INFER_THEN_USE_LIBRARIES], cwd=tmp_path, text=True)
    assert (tmp_path / "out/predictions.csv").exists()
    assert json.loads(output.splitlines()[-1]) == {
        "imported": [],
        "rows": [{"age": 40}, {"age": 50}],
        "largest": [[[0, 0, 1, 1]]],
        "layer": "Conv2d",
    }
