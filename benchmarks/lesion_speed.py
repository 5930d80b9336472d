"""Time lesion inference against the paper's network, and the active contour against scikit-image's Chan-Vese."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import ndimage
from skimage.segmentation import chan_vese

from benchmarks._harness import get_data_directory, print_table, time_interleaved
from monai_ext.bundle import list_presets, open_workflow
from monai_ext.data import inspect_lesion_case, plan_lesion_training, read_cases, read_mask, read_scan
from monai_ext.transforms import ActiveContour

BUNDLE = "lesion_2d_segmentation"
ITERATIONS = 30


def main(arguments: list[str]) -> None:
    """Print the table."""
    rows = []
    for name in ("lgg_brain_mr", "lidc_nodule_ct"):
        cases = read_cases(get_data_directory() / "segmentation" / name, inspect=inspect_lesion_case)
        plan, sample = plan_lesion_training(cases, cases), cases[::25]
        jobs = {
            "ours": _make_inference_job(plan, sample, []),
            "peer": _make_inference_job(plan, sample, [list_presets(BUNDLE)["paper"]]),
        }
        rows.append(
            _make_row(f"`{name}`, file to class indices", "`paper` preset", time_interleaved(jobs, 3), len(sample))
        )
        if name == "lgg_brain_mr":
            scans = [(read_scan(case["image"]), case["label"]) for case in cases[::9] if case["facts"]["diameter"]]
    pairs = [(scan.values[1].astype(np.float32), read_mask(label, scan) > 0) for scan, label in scans]
    rows.append(_time_contour("Contour, 256 px, real tumors", pairs))
    scattered = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(256, 256)), 6) > 0.03
    rows.append(_time_contour("Contour, 256 px, dense contours", [(pairs[0][0], scattered)]))
    rows.append(_time_contour("Contour, 1024 px", [tuple(ndimage.zoom(array, 4, order=0) for array in pairs[0])]))
    print_table(rows)


def _make_inference_job(plan: dict, cases: list[dict], overlays: list) -> Callable:
    """Make a job that runs the bundle's evaluator on `cases`. The weights do not affect the time."""
    workflow = open_workflow(BUNDLE, "inference", overlays=overlays)
    workflow.parser["plan"] = plan
    workflow.initialize()
    evaluator = workflow.evaluator
    evaluator.network.eval()
    return lambda: [evaluator.process(case) for case in cases]


def _time_contour(title: str, pairs: list) -> dict:
    contour = ActiveContour(ITERATIONS)
    inputs = [
        (torch.from_numpy(ndimage.gaussian_filter(mask.astype(np.float32), 2))[None], image) for image, mask in pairs
    ]
    jobs = {
        "ours": lambda: [contour(probability, image[None]) for probability, image in inputs],
        "peer": lambda: [
            chan_vese(image, tol=0, max_num_iter=ITERATIONS, init_level_set=probability[0].numpy() - 0.5)
            for probability, image in inputs
        ],
    }
    return _make_row(title, "`chan_vese`", time_interleaved(jobs, 3), len(pairs))


def _make_row(title: str, peer: str, seconds: dict[str, float], count: int) -> dict:
    our_ms, peer_ms = (1000 * seconds[name] / count for name in ("ours", "peer"))
    return {"Job": title, "Ours, ms": our_ms, "Peer": peer, "Peer, ms": peer_ms, "Times faster": peer_ms / our_ms}
