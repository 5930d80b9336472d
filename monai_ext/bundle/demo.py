"""Run a bundle end to end on phantom data."""

import pydoc
from pathlib import Path
from typing import Any

from monai_ext.bundle.devices import check_single_process
from monai_ext.bundle.location import check_required_modules, read_extension_metadata
from monai_ext.bundle.running import Settings, evaluate_bundle, infer_bundle, train_bundle
from monai_ext.data import InputError, read_cases, refuse_to_overwrite
from monai_ext.utils.files import StrPath

__all__ = ["run_demo", "write_demo_data"]


def write_demo_data(bundle: StrPath, folder: StrPath, **options: Any) -> Path:
    """Write the phantoms of `bundle` to the directory `folder`, and return the path of their data list."""
    demo = read_extension_metadata(bundle).get("demo")
    if demo is None:
        raise InputError(f"{bundle}: its metadata defines no demo")
    write_phantoms: Any = pydoc.locate(demo["phantoms"])
    return write_phantoms(Path(folder), **options)


def run_demo(bundle: StrPath, output: StrPath, settings: Settings = None) -> dict[str, Any]:
    """Write phantoms, train, infer and evaluate on the test split, and return the evaluation's ``metrics.json``."""
    data, run, predictions, evaluation = (Path(output, name) for name in ("data", "run", "predictions", "evaluation"))
    check_required_modules(bundle)
    check_single_process("the demo")
    refuse_to_overwrite([data, run, predictions, evaluation])
    data_list = write_demo_data(bundle, data)
    defaults = read_extension_metadata(bundle)["demo"]["settings"]
    train_bundle(bundle, data_list, run, settings={**defaults, "simulated": True, **(settings or {})})
    test_images = [case["image"] for case in read_cases(data_list, labels=None) if case.get("split") == "test"]
    device_setting = {key: value for key, value in (settings or {}).items() if key == "device"}
    infer_bundle(run, test_images, predictions, device_setting)
    return evaluate_bundle(run, data_list, evaluation, device_setting)
