"""Training with DataLoader workers. Each entry point has a different ``__main__``, which forkserver imports again."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from monai_ext.bundle import find_bundle, read_metadata
from monai_ext.phantoms import histology_phantom
from tests.demo_data import write_small_demo_data

MONAI_EXT = shutil.which("monai-ext", path=Path(sys.executable).parent)
SETTINGS = {"minutes": None, "epochs": 2, "steps_per_epoch": 2, "val_interval": 2, "num_workers": 2}
TRAINING_SCRIPT = """
import json, sys
from monai_ext.bundle import train_bundle

if __name__ == "__main__":
    train_bundle(*sys.argv[1:4], settings=json.loads(sys.argv[4]))
"""


def build_command(entry_point, name, data, run):
    settings = read_metadata(name)["monai_ext"]["demo"]["settings"] | SETTINGS
    if entry_point == "monai-ext":
        if MONAI_EXT is None:
            pytest.skip("the monai-ext script is not installed")
        options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        return [MONAI_EXT, "train", name, data, "-o", run, *options]
    if entry_point == "monai.bundle":
        settings |= {"config_file": find_bundle(name) / "configs/train.json", "dataset_dir": data, "output_dir": run}
        return [sys.executable, "-m", "monai.bundle", "run", *(f"--{key}={value}" for key, value in settings.items())]
    script = run.with_name("train.py")
    script.write_text(TRAINING_SCRIPT)
    return [sys.executable, script, name, data, run, json.dumps(settings)]


def check_training(entry_point, name, data, run):
    result = subprocess.run(build_command(entry_point, name, data, run), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert json.loads((run / "training.json").read_text())["steps"] == 4
    for unexpected_text in ("nanobind", "DeprecationWarning", "FutureWarning", "Traceback", "leaked"):
        assert unexpected_text not in result.stderr


def test_workers_receive_more_cached_tiles_than_the_file_descriptor_limit(tmp_path):
    """Forkserver sends at most 256 file descriptors to a worker, and the cache has one tensor for each tile."""
    image = np.moveaxis(histology_phantom(256).image, 0, -1)
    (data := tmp_path / "tiles").mkdir()
    for index in range(360):
        row, column = divmod(index, 19)
        Image.fromarray(image[10 * row :, 10 * column :][:64, :64]).save(data / f"tile{index}.png")
    check_training("monai-ext", "he_stain_dcgmm", data, tmp_path / "run")
    assert len(json.loads((tmp_path / "run/split.json").read_text())["train"]) > 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry_point", "name"), [("script", "lesion_2d_segmentation"), ("monai.bundle", "volume_vnet_segmentation")]
)
def test_entry_point_trains_with_workers(entry_point, name, tmp_path):
    """An entry point changes only ``__main__``. The fixture in test_every_bundle.py trains each bundle with workers."""
    check_training(entry_point, name, write_small_demo_data(name, tmp_path / "data", patients=5), tmp_path / "run")
