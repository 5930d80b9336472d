"""Extraction of planes and oriented boxes from a volume."""

from collections.abc import Sequence

import numpy as np
import torch
from nibabel.affines import apply_affine, voxel_sizes
from torch.nn import functional

__all__ = ["orthogonal_planes", "sample_grids"]

# For each view: its normal axis, then the row axis and the column axis of the plane.
VIEW_AXES = ((0, 1, 2), (1, 0, 2), (2, 0, 1))


def orthogonal_planes(volume: torch.Tensor, centres: torch.Tensor, size: int = 21, fill: float = 0.0) -> torch.Tensor:
    """Extract the three orthogonal planes through each of `centres`, in the input layout of `TriplanarCNN`.

    Args:
        volume: tensor of shape (C, X, Y, Z).
        centres: (N, 3) voxel indices.
        size: side length of the planes; must be odd.
        fill: padding value outside the volume.

    Returns:
        (N, 3 * C, size, size): the channels of the planes normal to X, Y and Z, in that order.

    Example:
        >>> orthogonal_planes(torch.arange(27.0).reshape(1, 3, 3, 3), torch.tensor([[1, 1, 1]]), 3)[0, :, 0]
        tensor([[ 9., 10., 11.],
                [ 3.,  4.,  5.],
                [ 1.,  4.,  7.]])
    """
    if size % 2 == 0 or volume.ndim != 4 or centres.ndim != 2 or centres.shape[1] != 3:
        shapes = f"{tuple(volume.shape)}, {tuple(centres.shape)} and {size}"
        raise ValueError(f"expected a (C, X, Y, Z) volume, (N, 3) centres and an odd size, got {shapes}")
    if not len(centres):
        return volume.new_empty(0, 3 * len(volume), size, size)
    low, high = centres.amin(0), centres.amax(0)
    if (low < 0).any() or (high.cpu() >= torch.tensor(volume.shape[1:])).any():
        raise ValueError(f"centres must be indices within the volume shape {tuple(volume.shape[1:])}")
    box = [slice(first, last + 1) for first, last in zip(low.tolist(), high.tolist(), strict=True)]
    padded, planes = crop_with_margin(volume, box, size // 2, fill), []
    for normal, rows, columns in VIEW_AXES:
        corner = list((centres - low).T)
        corner[normal] = corner[normal] + size // 2
        windows = padded.unfold(rows + 1, size, 1).unfold(columns + 1, size, 1)
        planes.append(windows[:, corner[0], corner[1], corner[2]])
    return torch.cat(planes).transpose(0, 1)


def crop_with_margin(volume: torch.Tensor, box: Sequence[slice], margin: int, fill: float) -> torch.Tensor:
    """Crop `box` plus `margin` voxels from a (C, X, Y, Z) volume, padding with `fill` outside the volume."""
    clipped_box: list[slice] = []
    padding: list[int] = []
    for interval, length in zip(box, volume.shape[1:], strict=True):
        clipped_box.append(slice(max(interval.start - margin, 0), interval.stop + margin))
        padding = [max(margin - interval.start, 0), max(interval.stop + margin - length, 0), *padding]
    return functional.pad(volume[:, clipped_box[0], clipped_box[1], clipped_box[2]], padding, value=fill)


def find_bounding_box(mask: torch.Tensor, margin: int = 0, multiple: int = 1) -> tuple[slice, ...]:
    """Return the bounding slices of a non-empty `mask` plus `margin`, enlarged to a `multiple` where it fits."""
    box = []
    for axis, length in enumerate(mask.shape):
        occupied = mask.movedim(axis, 0).flatten(1).any(1).nonzero()
        start, stop = max(int(occupied[0]) - margin, 0), min(int(occupied[-1]) + 1 + margin, length)
        box_length = min(-(-(stop - start) // multiple) * multiple, length)
        start = min(start, length - box_length)
        box.append(slice(start, start + box_length))
    return tuple(box)


def sample_grids(volume: np.ndarray, centres: np.ndarray, steps: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Interpolate an (X, Y, Z) volume trilinearly on arbitrarily oriented grids. Points outside the volume are 0.

    Args:
        volume: the source; contiguous float32 or uint8 avoids a copy.
        centres: (N, 3) grid centers, in voxels.
        steps: (N, 3, 3) step vectors; row i is a grid's step along its axis i, in voxels.
        shape: the three side lengths of each grid.

    Returns:
        (N, *shape), float32.
    """
    from monai_ext.ops.needle.kernels import interpolate_grids

    steps = np.ascontiguousarray(steps, np.float32)
    result = np.empty((len(centres), *shape), np.float32)
    origins = np.ascontiguousarray(centres - (np.array(shape) - 1) / 2 @ steps, np.float32)
    interpolate_grids(
        np.ascontiguousarray(volume, np.uint8 if volume.dtype == np.uint8 else np.float32), origins, steps, result
    )
    return result


def sample_box(volume: np.ndarray, affine: np.ndarray, box_affine: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resample `volume`, whose affine is `affine`, to the grid with `box_affine` and `shape`."""
    to_voxels = np.linalg.solve(affine, box_affine)
    center = apply_affine(to_voxels, (np.array(shape) - 1) / 2)
    return sample_grids(volume, center[None], to_voxels[None, :3, :3].swapaxes(1, 2), shape)[0]


def compute_enclosing_grid(
    points: np.ndarray, frame: np.ndarray, margin: float, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the affine and shape of a grid along the rows of `frame` that encloses `points` plus `margin` mm."""
    local = points @ frame.T
    shape = np.ceil((np.ptp(local, axis=0) + 2 * margin) / step).astype(int) + 1
    affine = np.eye(4)
    affine[:3, :3] = step * frame.T
    affine[:3, 3] = ((local.min(0) + local.max(0)) / 2 - step * (shape - 1) / 2) @ frame
    return affine, shape


def trace_field_of_view(
    volume: np.ndarray, affine: np.ndarray, start: np.ndarray, direction: np.ndarray
) -> tuple[float, float]:
    """Return the distance along a ray to its last positive voxel, and the fraction of that path which is positive."""
    sizes = voxel_sizes(affine)
    distances = np.arange(0, np.linalg.norm(sizes * volume.shape), sizes.min() / 2)
    voxels = np.rint(apply_affine(np.linalg.inv(affine), start + distances[:, None] * direction)).astype(int)
    in_bounds = np.flatnonzero(((voxels >= 0) & (voxels < volume.shape)).all(1))
    visible = in_bounds[volume[tuple(voxels[in_bounds].T)] > 0]
    return (float(distances[visible[-1]]), len(visible) / (visible[-1] + 1)) if len(visible) else (0.0, 1.0)
