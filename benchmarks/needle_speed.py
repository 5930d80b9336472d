"""Time the needle networks and the thesis's methods on 174 x 189 x 188 voxels; measure memory on 452 x 280 x 292."""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.metrics import get_confusion_matrix
from scipy import special

from benchmarks._harness import print_table, run_in_new_process, time_interleaved
from monai_ext.bundle import infer_bundle, load_weights, open_workflow
from monai_ext.bundle.running import list_preset_files
from monai_ext.inferers import MultiSliceInferer, TriplanarInferer
from monai_ext.metrics import NeedleScoring, voxel_scores
from monai_ext.ops import Needle, orthogonal_planes
from monai_ext.phantoms import NeedleSimulator, speckle_phantom
from monai_ext.transforms import FitNeedled

SHAPE, LARGE_SHAPE = (174, 189, 188), (452, 280, 292)
VOXEL_COUNT = math.prod(SHAPE)
PARTS = ("cnn", "fcn", "growth", "memory")


def main(arguments: list[str]) -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser("needle_speed", description=__doc__)
    parser.add_argument("triplanar", type=Path, help="a run of needle_us_triplanar, from needle_accuracy")
    parser.add_argument("fcn", type=Path, help="a run of needle_us_fcn")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary_dir, torch.no_grad():
        directory = Path(temporary_dir)
        if "memory" in options.parts:  # first, since a new process starts with its parent's peak
            large, _ = run_in_new_process(_write_volume, directory, LARGE_SHAPE, 0.36)
            runs = (options.triplanar, options.fcn)
            print_table(
                [{"Run": r.name, **run_in_new_process(infer_bundle, r, [large], directory / r.name)[1]} for r in runs]
            )
        if "growth" in options.parts:
            baseline, large = (time_interleaved(_create_postprocessing_jobs(side), repeats=1) for side in (96, 207))
            print_table(
                [{"Step": k, "ms": 1000 * baseline[k], "Growth at 10x": large[k] / baseline[k]} for k in baseline]
            )
        if not {"cnn", "fcn"} & set(options.parts):
            return
        # At 0.5 mm the networks process every voxel. At the thesis's 0.2 mm, the working grid has fewer voxels.
        files = {spacing: _write_volume(directory, SHAPE, spacing) for spacing in (0.5, 0.2)}
        _write_volume(directory, (24, 64, 64), 0.5)
        if "cnn" in options.parts:
            _print_comparison(_time_cnn(options.triplanar, files))
        if "fcn" in options.parts:
            _print_comparison(_time_fcn(options.fcn, files))


def _time_cnn(run: Path, files: dict[float, Path]) -> dict[str, float]:
    paper, volume = _create_paper_network("needle_us_triplanar"), torch.randn(1, 1, *SHAPE)
    default, centers = _load_evaluator(run).network, torch.randint(min(SHAPE), (2048, 3))
    dense, block = TriplanarInferer(), volume[..., :87, :95, :94]

    def time_patchwise(network: torch.nn.Module) -> float:
        batches = [orthogonal_planes(volume[0], centers).split(size) for size in (16, 128)]
        return (
            min(_time_job(lambda chunks=chunks: [network(batch) for batch in chunks]) for chunks in batches)
            * VOXEL_COUNT
            / 2048
        )

    seconds = {
        "paper, patch by patch (2,048 voxels, best batch size, scaled)": time_patchwise(paper),
        "paper, dense (one of its 8 blocks, scaled)": _time_job(lambda: dense(block, paper), False)
        * VOXEL_COUNT
        / block.numel(),
        "default, patch by patch (same method)": time_patchwise(default),
        "default, dense": _time_job(lambda: dense(volume, default), warm_up=False),
    }
    tips = []
    for spacing, step in ((0.5, 1), (0.5, 2), (0.2, 2)):
        name = f"default, search_step {step}, to the fitted needle, {spacing} mm"
        seconds[name], needle = _time_detection(_load_evaluator(run, search_step=step), files[spacing])
        tips.append(needle.tip)
    print(f"The tips of the exact and the coarse-to-fine search are {np.linalg.norm(tips[0] - tips[1]):.3f} mm apart.")
    return seconds


def _time_fcn(run: Path, files: dict[float, Path]) -> dict[str, float]:
    paper, evaluator, volume = _create_paper_network("needle_us_fcn"), _load_evaluator(run), torch.randn(1, 1, *SHAPE)
    forward, seconds = evaluator.inferer.forward, {}
    part, scale = volume[:, :, :6], 2 * SHAPE[0] / 6  # either direction has as many pixels
    paper_inferer, default_inferer = MultiSliceInferer(3, 10, axes=[0]), MultiSliceInferer(axes=[0, 2])
    seconds["paper, two directions, float32 (6 slices, scaled)"] = scale * _time_job(lambda: paper_inferer(part, paper))
    seconds["paper, two directions, bfloat16 (same method)"] = scale * _time_job(
        lambda: forward(part, paper_inferer, paper)
    )
    seconds["default, two directions, float32"] = _time_job(lambda: default_inferer(volume, evaluator.network))
    seconds["default, two directions, bfloat16"] = _time_job(
        lambda: forward(volume, default_inferer, evaluator.network)
    )
    for spacing, file in files.items():
        seconds[f"default, three directions, to the fitted needle, {spacing} mm"] = _time_detection(evaluator, file)[0]
    return seconds


def _create_postprocessing_jobs(side: int) -> dict[str, Callable[[], object]]:
    """Create the postprocessing and scoring jobs for a cube with a needle and noise."""
    affine, rng = np.diag([0.5, 0.5, 0.5, 1]), np.random.default_rng(0)
    needle = Needle(np.array([0.0, 10, 10]), np.array([30.0, 20, 25]), 1.47)
    mask = needle.mask((side,) * 3, affine)
    log_odds = 8 * mask + rng.normal(-7, 1.5, mask.shape).astype(np.float32)
    maps = {"image": 1.0 + mask, "label": mask, "pred": special.expit(log_odds)}
    item = {key: MetaTensor(values[None], torch.from_numpy(affine)) for key, values in maps.items()}
    fit = FitNeedled("pred", details=True)
    fitted, pair = fit(item | {"truth": needle}), (log_odds > 0, mask > 0)
    batches = [torch.from_numpy(part)[None, None] for part in pair]
    return {
        "FitNeedled": lambda: fit(item),
        "NeedleScoring": lambda: NeedleScoring().case(fitted),
        "voxel_scores": lambda: voxel_scores(*pair),
        "MONAI's get_confusion_matrix": lambda: get_confusion_matrix(*batches),
    }


def _print_comparison(seconds: dict[str, float]) -> None:
    first = next(iter(seconds.values()))
    rows = [
        (name, duration, 1e6 * duration / VOXEL_COUNT, round(first / duration)) for name, duration in seconds.items()
    ]
    print_table([dict(zip(("Method", "Seconds", "µs per voxel", "Speedup"), row, strict=True)) for row in rows])


def _time_job(job: Callable[[], object], warm_up: bool = True) -> float:
    if warm_up:
        job()
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _time_detection(evaluator: Any, file: Path) -> tuple[float, Any]:
    """Time reading, inference and fitting; return the seconds and the needle."""
    items = []
    evaluator.process({"image": file.with_name("24_0.5.nii")})  # loads the compiled loops
    return _time_job(lambda: items.append(evaluator.process({"image": file})), warm_up=False), items[-1]["needles"][0]


def _create_paper_network(bundle: str) -> torch.nn.Module:
    return open_workflow(bundle, "inference", overlays=list_preset_files(bundle, "paper")).parser.network_def.eval()


def _load_evaluator(run: Path, **settings: Any) -> Any:
    workflow = open_workflow(run, "inference", settings | {"device": "cpu"})
    workflow.initialize()
    load_weights(workflow.network_def, run)
    return workflow.evaluator


def _write_volume(directory: Path, shape: tuple[int, ...], spacing: float) -> Path:
    """Write a speckle volume without empty corners, which the inferers would skip."""
    image, affine = speckle_phantom(shape, spacing, seed=1), np.diag([spacing, spacing, spacing, 1])
    image = np.where(image > 0, image, np.roll(image, (shape[0] // 2, shape[1] // 2), (0, 1)).clip(30))
    NeedleSimulator(length=(25, 30))(image, affine, np.random.default_rng(0), beam_axis=1)
    path = directory / f"{shape[0]}_{spacing}.nii"
    nibabel.Nifti1Image(image, affine).to_filename(path)
    return path
