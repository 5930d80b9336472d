"""The training dataset of the needle networks: patch centers in volumes, each of which yields several samples."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_ext.data.datalist.cases import map_cases
from monai_ext.data.views.needle import WorkingGrid, get_affine_in_mm
from monai_ext.ops.needle.grids import sample_grids
from monai_ext.ops.needle.shape import BeamAxis, normalize_vectors
from monai_ext.utils.errors import InputError

__all__ = ["NeedleSiteDataset", "join_samples"]

PATCH_CENTER_COUNT, HARVESTED_COUNT = 4096, 512
DEFAULT_SIMULATED_FRACTION = 0.3
PHANTOM_FRACTION = 0.3
MAX_STRETCH, GAMMA_RANGE, MAX_VARIANT_VOXELS = 1.4, (0.8, 1.7), 2**26
Load = Callable[[dict], dict]


@dataclass
class NeedleAnnotation:
    """A mask of one or more needles at its original resolution, with its geometry on the working grid.

    Attributes:
        mask: the mask, cropped to the needles.
        to_mask: the affine from working voxels to voxels of `mask`.
        points: (N, 3) working-grid coordinates of the mask's voxels.
        directions: (N, 3) unit directions on the working grid, of the needle that is nearest to each of `points`.
        diameters: the diameter of each needle, in mm.
    """

    mask: np.ndarray
    to_mask: np.ndarray
    points: np.ndarray
    directions: np.ndarray
    diameters: list[float]

    def get_direction(self, voxel: np.ndarray) -> np.ndarray:
        """Return the direction of the needle that is nearest to the working-grid `voxel`."""
        return self.directions[np.abs(self.points - voxel).sum(1).argmin()]

    def sample_mask(self, centers: np.ndarray, steps: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Interpolate the mask, in [0, 1], on grids in working voxels. See `sample_grids` for the arguments."""
        return sample_grids(self.mask, apply_affine(self.to_mask, centers), steps @ self.to_mask[:3, :3].T, shape)


class NeedleSiteDataset(Dataset):
    """Fixed patch centers in the training volumes: on annotated needles, at bright voxels, and at random voxels.

    The transform receives the ``volume`` on the working grid, the center ``voxel``, the volume's ``marked`` needle
    annotation or None, and the flags ``on_needle`` and ``simulate``. It returns several samples and an ``at_site`` mask
    of those at the patch center. Those get the item's ``index`` for `HardExampleMining`, and the others get -1. The
    volumes are kept in memory, at two bytes per working voxel.

    Args:
        data: the training cases.
        load: returns a case's normalized ``image`` and, if it has a mask, its ``label`` and the fitted ``targets``.
        transform: a `RandNeedlePlanes` or `RandNeedleSlices`.
        spacing: see `WorkingGrid`.
        beam_axis: see `WorkingGrid`.
        backgrounds: additional needle-free volumes, normalized and on the working grid.
        simulated_share: sampling probability of the patch centers off annotated needles, where needles are simulated.
            Defaults to 0.3, and is 1 if no mask contains a needle. With 0, it is 0.3 and nothing is simulated.
        variants: number of warped, contrast-adjusted copies of the needle-free scans, which reduce overfitting to the
            anatomy of a few scans. Their total size is limited to 2^26 voxels.
        harvested_fraction: sampling probability of 512 additional patch centers, which `FalsePositiveHarvester` moves
            to the network's false positives. Until then they are at random voxels.

    Attributes:
        scans: the ``volume`` and ``marked`` of each training scan and warped copy.
        harvested: the index in `scans` and the voxel of each additional patch center, as rows of a tensor in shared
            memory, so that the loader's worker processes receive updates.
        weights: the sampling weight of each item, for a `WeightedRandomSampler`.
        diameters: the diameters of the annotated needles, in mm, rounded to 0.05.
    """

    def __init__(
        self,
        data: Sequence[dict],
        load: Load,
        transform: Callable[[dict], dict],
        spacing: float = 0.5,
        beam_axis: BeamAxis = None,
        backgrounds: Sequence[np.ndarray] = (),
        simulated_share: float | None = None,
        variants: int = 0,
        harvested_fraction: float = 0.0,
    ) -> None:
        if not 0 <= harvested_fraction < 1:
            raise InputError(f"harvested_fraction must be at least 0 and below 1, got {harvested_fraction!r}")
        if simulated_share is not None and not 0 <= simulated_share <= 1:
            raise InputError(f"simulated_share must be from 0 to 1, got {simulated_share!r}")
        scans = map_cases(lambda case: _prepare_scan(load(case), spacing, beam_axis), data, "Preparing")
        scans += _create_warped_variants([scan["volume"] for scan in scans if not scan["marked"]], variants)
        phantoms = [{"volume": volume.astype(np.float16), "marked": None} for volume in backgrounds]
        annotated = [scan for scan in scans if scan["marked"]]
        fraction = 1.0 if not annotated else DEFAULT_SIMULATED_FRACTION if simulated_share is None else simulated_share
        simulate, fraction = fraction > 0, fraction or DEFAULT_SIMULATED_FRACTION
        phantom_fraction = fraction * PHANTOM_FRACTION * bool(phantoms) * simulate
        groups = [
            (annotated, True, 1 - fraction),
            (scans, False, fraction - phantom_fraction),
            (phantoms, False, phantom_fraction),
        ]
        rng, patch_centers, weights = np.random.default_rng(0), [], []
        for volumes, on_needle, group_fraction in groups:
            for scan in volumes if group_fraction else ():
                count = max(8, round(PATCH_CENTER_COUNT * group_fraction / len(volumes)))
                if on_needle:
                    voxels = rng.choice(scan["marked"].points, count)
                else:
                    voxels = _sample_background_voxels(scan, count, rng)
                shared = scan | {"on_needle": on_needle, "simulate": simulate and not on_needle}
                patch_centers += [shared | {"voxel": voxel} for voxel in np.rint(voxels).astype(int)]
                weights += [group_fraction / len(volumes) / count] * count
        harvested_count = HARVESTED_COUNT if harvested_fraction and scans else 0
        self.scans, self.harvested = scans, torch.zeros((harvested_count, 4), dtype=torch.int64).share_memory_()
        for index, scan in enumerate(scans[:harvested_count]):
            rows, volume = self.harvested.numpy()[index :: len(scans)], scan["volume"]
            rows[:, 0] = index
            rows[:, 1:].T[:] = np.unravel_index(rng.choice(np.flatnonzero(volume), len(rows)), volume.shape)
        patch_centers += [{"harvested": True, "on_needle": False, "simulate": simulate}] * harvested_count
        super().__init__(patch_centers, transform)
        self.sample_transform = transform
        harvested_weights = np.full(harvested_count, harvested_fraction / HARVESTED_COUNT)
        self.weights = np.concatenate([np.array(weights) * (1 - harvested_fraction), harvested_weights])
        diameters = (diameter for scan in annotated for diameter in scan["marked"].diameters)
        self.diameters = sorted({max(1, round(20 * diameter)) / 20 for diameter in diameters})

    def __getitem__(self, index: int | slice | Sequence[int]) -> Any:
        if isinstance(index, slice | Sequence):
            return super().__getitem__(index)
        item = self.data[index]
        if item.get("harvested"):
            row = self.harvested[index % len(self) - len(self)].numpy()
            item = item | self.scans[row[0]] | {"voxel": row[1:]}
        samples = self.sample_transform(item)
        samples["index"] = np.where(samples.pop("at_site"), index, -1)
        return {key: torch.from_numpy(values) for key, values in samples.items()}


def join_samples(items: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Concatenate items that are each a batch of samples. Use it as a data loader's ``collate_fn``."""
    return {key: torch.cat([item[key] for item in items]) for key in items[0]}


def _prepare_scan(item: Mapping[str, Any], spacing: float, beam_axis: BeamAxis) -> dict[str, Any]:
    affine = get_affine_in_mm(item["image"])
    grid = WorkingGrid(item["image"].shape[1:], affine, spacing, beam_axis)
    volume, annotation = grid.resample_to_working_grid(item["image"].as_tensor()[0]).half().numpy(), None
    if not volume.any():
        raise InputError("volume is blank: all voxels are 0 after normalization")
    if targets := item.get("targets"):
        mask = item["label"].numpy()[0]
        voxels, to_voxels = np.argwhere(mask), np.linalg.solve(affine, grid.affine)
        points = apply_affine(np.linalg.inv(to_voxels), voxels)
        low, high = voxels.min(0), voxels.max(0) + 1
        to_voxels[:3, 3] -= low - 1
        directions = np.linalg.solve(grid.affine[:3, :3], np.transpose([target.direction for target in targets])).T
        nearest = np.argmax([target.depth(apply_affine(affine, voxels)) for target in targets], axis=0)
        diameters = [target.diameter for target in targets]
        cropped = np.pad(mask[*map(slice, low, high)], 1).astype(np.uint8)
        annotation = NeedleAnnotation(cropped, to_voxels, points, normalize_vectors(directions)[nearest], diameters)
    return {"volume": volume, "marked": annotation}


def _create_warped_variants(volumes: Sequence[np.ndarray], count: int) -> list[dict[str, Any]]:
    rng, variants, voxel_count = np.random.default_rng(0), [], 0
    for source in itertools.islice(itertools.cycle(volumes), count):
        stretch = MAX_STRETCH ** rng.uniform(-1, 1, 3)
        shape = np.ceil(source.shape * stretch).astype(int)
        if (voxel_count := voxel_count + shape.prod()) > MAX_VARIANT_VOXELS:
            break
        steps = np.diag(1 / stretch) + rng.normal(0, 0.1, (3, 3))
        volume = sample_grids(source, (np.array([source.shape]) - 1) / 2, steps[None], shape.tolist())[0]
        volume **= rng.uniform(*GAMMA_RANGE)
        if volume.any():
            variants.append({"volume": (volume / volume[volume > 0].mean()).astype(np.float16), "marked": None})
    return variants


def _sample_background_voxels(scan: Mapping[str, Any], count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `count` voxels in the field of view: half with the highest local contrast, and half uniformly."""
    volume = scan["volume"].astype(np.float32)
    sampled = rng.choice(np.flatnonzero(volume), 50 * count)
    in_view = (volume > 0).astype(np.float32)  # avoids a false contrast at the edge of the field of view
    local_mean, local_coverage = (ndimage.uniform_filter(values, 7).ravel()[sampled] for values in (volume, in_view))
    contrast = ndimage.uniform_filter(volume, 2).ravel()[sampled] / (0.3 + local_mean / local_coverage)
    # The default sort orders ties by the CPU's SIMD extensions, so one seed would give different voxels.
    brightest = sampled[np.argsort(-contrast, stable=True)[: count // 2]]
    selected = np.concatenate([brightest, sampled[: count - count // 2]])
    return np.column_stack(np.unravel_index(selected, volume.shape))
