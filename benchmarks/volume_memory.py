"""Peak memory and time of segmenting and scoring a CT of 512 x 512 x 600 voxels, file to file."""

import argparse
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch

from benchmarks._harness import get_data_directory, print_table, run_in_new_process
from monai_ext.bundle import evaluate_bundle, infer_bundle, open_workflow
from monai_ext.data import inspect_volume_case, plan_volume_training, read_cases, split_cases, write_csv
from monai_ext.phantoms import volume_phantom

SIZE, SPACING = (512, 512, 600), (0.8, 0.8, 1.0)


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("volume_memory", description=__doc__)
    parser.add_argument("--classes", type=int, default=2, help="number of classes, including the background")
    parser.add_argument("--probabilities", action="store_true")
    parser.add_argument("--run", type=Path, help="a run on openkbp, to time on an upsampled CT instead of a phantom")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary_dir:
        if options.run:
            return _measure_run(options.run, Path(temporary_dir))
        run_in_new_process(_write_ct, Path(temporary_dir))
        plan, planning_usage = run_in_new_process(_make_plan, Path(temporary_dir))
        _, segmenting_usage = run_in_new_process(_segment_ct, Path(temporary_dir), options, plan)
        _, scoring_usage = run_in_new_process(_evaluate_ct, Path(temporary_dir), plan)
    steps = {
        "Check and plan": planning_usage,
        "Segment": segmenting_usage,
        "Evaluate, with a threshold for a network": scoring_usage,
    }
    print_table([{"Step": step, **usage} for step, usage in steps.items()])


def _measure_run(run: Path, directory: Path) -> None:
    run_in_new_process(_write_upsampled_ct, directory)
    _, segmenting_usage = run_in_new_process(infer_bundle, run, [directory / "ct.nii.gz"], directory / "predictions")
    results, scoring_usage = run_in_new_process(evaluate_bundle, run, directory / "cases.csv", directory / "scores")
    scoring_row = {"Step": "Evaluate", **scoring_usage, "Dice": results["scores"]["dice"]}
    print_table([{"Step": "Segment", **segmenting_usage}, scoring_row])


def _write_upsampled_ct(directory: Path) -> None:
    """Write a validation case at `SIZE`, with its field of view."""
    case = split_cases(read_cases(get_data_directory() / "openkbp"))["val"][0]
    for key, name, mode in (("image", "ct", "trilinear"), ("label", "mask", "nearest-exact")):
        source = nibabel.load(case[key])
        values = torch.nn.functional.interpolate(torch.tensor(source.get_fdata())[None, None].float(), SIZE, mode=mode)
        affine = source.affine @ np.diag([*np.divide(source.shape, SIZE), 1])
        nibabel.Nifti1Image(values[0, 0].short().numpy(), affine).to_filename(directory / f"{name}.nii.gz")
    write_csv(directory / "cases.csv", [{"image": "ct.nii.gz", "label": "mask.nii.gz", "patient": "upsampled"}])


def _write_ct(directory: Path) -> None:
    """Write a CT and its mask as DICOM converters do: in LPS order, with an intercept."""
    image, label = (np.tile(array, (16, 22, 38))[: SIZE[0], : SIZE[1], : SIZE[2]] for array in volume_phantom())
    affine = np.diag([-SPACING[0], -SPACING[1], SPACING[2], 1])
    ct = nibabel.Nifti1Image(image + 1024, affine)
    ct.header.set_slope_inter(1, -1024)
    ct.to_filename(directory / "ct.nii.gz")
    nibabel.Nifti1Image((label == 2).astype(np.uint8), affine).to_filename(directory / "mask.nii.gz")


def _make_plan(directory: Path) -> dict:
    case = {"image": directory / "ct.nii.gz", "label": directory / "mask.nii.gz"}
    cases = [case | {"facts": inspect_volume_case(case)}]
    return plan_volume_training(cases, cases, spacing=SPACING)


def _segment_ct(directory: Path, options: argparse.Namespace, plan: dict) -> None:
    """Run the bundle's inference at the CT's full resolution. The weights do not affect the memory."""
    settings = {"dataset_dir": directory / "ct.nii.gz", "output_dir": directory, "probabilities": options.probabilities}
    workflow = open_workflow("volume_vnet_segmentation", "inference", settings | {"use_filter": True})
    workflow.parser["plan"] = plan | {
        "classes": [str(index) for index in range(options.classes)],
        "label_values": list(range(1, options.classes)),
    }
    workflow.initialize()
    workflow.evaluator.run()


def _evaluate_ct(directory: Path, plan: dict) -> None:
    """Evaluate a threshold network, whose scattered predictions are the worst case for the scores."""
    threshold = torch.nn.Conv3d(1, 2, 1).requires_grad_(False)
    threshold.weight[:, 0, 0, 0, 0], threshold.bias[:] = torch.tensor([0, 50]), torch.tensor([0, -50])
    settings = {"dataset_dir": directory, "output_dir": directory / "scores"}
    workflow = open_workflow("volume_vnet_segmentation", "evaluate", settings)
    workflow.parser.update({"plan": plan, "network_def": {"_target_": lambda: threshold}})
    workflow.initialize()
    workflow.evaluator.run()
