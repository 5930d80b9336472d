"""The array transforms at a usual size and at ten times that, alone and in a DataLoader: ``[TRANSFORM...]``.

The inputs are the test suite's phantoms, repeated to size. A peer is the closest MONAI transform.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from monai import transforms as monai_transforms
from monai.data import DataLoader, Dataset

from benchmarks._harness import print_growth, time_interleaved
from monai_ext import transforms
from tests.transforms.cases import Case, list_cases

USUAL_VALUES = {1: 27_286, 2: 384**2, 3: 96**3}  # by the number of axes
LOADER_ITEMS = 4
PEERS: dict[str, Callable[[], Callable]] = {
    "MostLikelyClass": partial(monai_transforms.AsDiscrete, argmax=True),
    "NormalizeScan": partial(monai_transforms.NormalizeIntensity, nonzero=True, channel_wise=True),
    "FilterPieces": partial(monai_transforms.KeepLargestConnectedComponent, [1]),
    "RandWarpedPatch": partial(monai_transforms.RandAffine, 1.0, 0.5, scale_range=0.2, spatial_size=(32, 32)),
    "RandOrientedCrop": partial(monai_transforms.RandAffine, 1.0, 3.1, scale_range=0.2, spatial_size=(32, 32)),
    "RandVolumePatch": partial(monai_transforms.RandAffine, 1.0, [0.25] * 3, scale_range=0.2, spatial_size=(12, 8, 16)),
    "RandScanIntensity": lambda: monai_transforms.Compose(
        [
            monai_transforms.RandAdjustContrast(1.0),
            monai_transforms.RandScaleIntensity(0.2, 1.0),
            monai_transforms.RandGaussianNoise(1.0),
        ]
    ),
}


def tile_array(values: np.ndarray, factor: int) -> np.ndarray:
    """Mirror-pad the channel-first `values` to `factor` times the usual number of values per channel."""
    axes = values.ndim - 1
    side = round((factor * USUAL_VALUES[axes]) ** (1 / axes))
    padded = np.pad(values, [(0, 0), *[(0, side)] * axes], "symmetric")
    return np.ascontiguousarray(padded[(slice(None), *[slice(side)] * axes)])


def measure_transform(case: Case, factor: int) -> dict[str, float]:
    """Return the seconds per call of the transform, its peer and its DataLoader form."""
    item = {
        key: torch.from_numpy(tile_array(factory(), factor))
        for key, factory in {"x": case.sample, **case.companions}.items()
    }
    jobs = {"ours": partial(getattr(transforms, case.name)(**case.kwargs), *item.values())}
    if case.name in PEERS:
        jobs["peer"] = partial(PEERS[case.name](), item["x"])
    if factor == 1:
        dataset = Dataset([item] * LOADER_ITEMS, getattr(transforms, f"{case.name}d")(keys="x", **case.kwargs))
        jobs["loader"] = partial(list, DataLoader(dataset, collate_fn=list))
    return {
        job: seconds / (LOADER_ITEMS if job == "loader" else 1) for job, seconds in time_interleaved(jobs, 3).items()
    }


def main(names: list[str]) -> None:
    cases = [case for case in list_cases() if case.repeatable and case.name in (names or [case.name])]
    print_growth({case.name: [measure_transform(case, 1), measure_transform(case, 10)] for case in cases})
