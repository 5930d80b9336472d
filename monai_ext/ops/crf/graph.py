"""The validated CRF inputs: the grid cells that are nodes, and each kernel's features at those nodes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_ext.ops.crf.kernel import GaussianKernel, broadcast_widths

TRUNCATION_SIGMAS = 3.5  # exact kernels then keep 99.8% of their mass in 2D, and 99.3% in 3D
MIN_SIGMA = 0.05  # neighbor weights vanish at this width, and smaller widths would overflow the lattice
MAX_FEATURE = 1e6  # in feature sigmas; beyond it float32 cannot resolve the kernel
RANGE_TOLERANCE = 1e-3  # the distance by which a probability may lie outside [0, 1]
SUM_TOLERANCE = 0.05  # accepts probabilities that were rounded or stored in 8 bits

Filter = Callable[[torch.Tensor], torch.Tensor]  # the weighted, normalized kernels applied to (channels, nodes)


class Nodes(NamedTuple):
    """The grid cells that are nodes of the graph. Node values have the shape (channels, nodes)."""

    shape: tuple[int, ...]
    cells: torch.Tensor  # flat indices, ascending

    @property
    def covers_grid(self) -> bool:
        return len(self.cells) == math.prod(self.shape)

    def gather_values(self, grid: torch.Tensor) -> torch.Tensor:
        return grid.flatten(1) if self.covers_grid else grid.flatten(1).index_select(1, self.cells)

    def scatter_values(self, values: torch.Tensor, background: torch.Tensor | None = None) -> torch.Tensor:
        """Return a grid with `values` at the nodes, and `background` or 0 elsewhere."""
        if not self.covers_grid:
            flat = values.new_zeros(len(values), math.prod(self.shape)) if background is None else background.flatten(1)
            values = flat.index_copy(1, self.cells, values)
        return values.unflatten(1, self.shape)

    def get_coordinates(self, axis: int) -> torch.Tensor:
        return self.cells // math.prod(self.shape[axis + 1 :]) % self.shape[axis]


class Term(NamedTuple):
    """A `GaussianKernel` restricted to the nodes."""

    weight: torch.Tensor
    sigma: tuple[float, ...]
    features: torch.Tensor  # (channels, nodes) in feature sigmas; no channels for a kernel that only smooths


def convert_to_plain_tensor(values: Any) -> torch.Tensor:
    """Return a plain tensor. Arrays are copied, as torch rejects reversed, read-only and big-endian ones."""
    if isinstance(values, torch.Tensor):
        return values.as_subclass(torch.Tensor)
    array = np.asarray(values)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def compute_radii(sigma: Sequence[float], shape: Sequence[int]) -> tuple[int, ...]:
    """Return the truncation radius of an exact kernel along each axis, in cells."""
    return tuple(min(int(TRUNCATION_SIGMAS * width), size - 1) for width, size in zip(sigma, shape, strict=True))


def find_nodes(probabilities: torch.Tensor, kernels: Sequence[GaussianKernel], mask: Any) -> Nodes:
    """Return the cells in `mask`, except one-hot cells that are too far from any uncertain cell to affect it."""
    if not 2 <= probabilities.ndim <= 4 or len(probabilities) < 2:
        raise ValueError(
            "expected probabilities shaped (classes, *spatial), with 2 or more classes and 1 to 3 spatial axes, "
            f"got {tuple(probabilities.shape)}"
        )
    shape, device = tuple(probabilities.shape[1:]), probabilities.device
    is_inside = (
        torch.ones(shape, dtype=torch.bool, device=device)
        if mask is None
        else convert_to_plain_tensor(mask).to(device) != 0
    )
    if is_inside.shape != shape:
        raise ValueError(f"expected a mask shaped {shape}, like the probabilities' grid, got {tuple(is_inside.shape)}")
    nodes = Nodes(shape, is_inside.flatten().nonzero()[:, 0])
    values = nodes.gather_values(probabilities.detach())
    _check_probabilities(values)
    is_uncertain = values.clamp_min(0).sign_().sum(0) > 1
    if kernels and 2 * is_uncertain.sum() < len(is_uncertain):
        from scipy.ndimage import maximum_filter

        # Twice the radius, because a neighbor's normalization depends on its own neighbors.
        max_radii = np.max([compute_radii(_resolve_sigma(kernel, shape), shape) for kernel in kernels], axis=0)
        uncertain_grid = nodes.scatter_values(is_uncertain[None])[0].cpu().numpy()
        is_near = maximum_filter(uncertain_grid, 4 * max_radii + 1, mode="constant")
        return Nodes(shape, (is_inside & torch.from_numpy(is_near).to(device)).flatten().nonzero()[:, 0])
    return nodes


def create_term(kernel: GaussianKernel, nodes: Nodes, reference: torch.Tensor) -> Term:
    """Restrict `kernel` to `nodes`, with the device and dtype of `reference`."""
    features = reference.new_zeros(0, len(nodes.cells))
    if kernel.features is not None:
        grid = convert_to_plain_tensor(kernel.features)
        if grid.shape[1:] != nodes.shape or not len(grid):
            raise ValueError(
                f"expected features shaped (channels, {', '.join(map(str, nodes.shape))}), got {tuple(grid.shape)}"
            )
        widths = broadcast_widths(kernel.feature_sigma, len(grid), "feature_sigma", "channel")
        features = nodes.gather_values(grid.to(reference)) / reference.new_tensor(widths)[:, None]
        if features.numel() and not features.detach().abs().max() <= MAX_FEATURE:
            raise ValueError(f"features must be finite and at most {MAX_FEATURE:,.0f} times feature_sigma")
    return Term(
        convert_to_plain_tensor(kernel.weight).to(reference).reshape(()), _resolve_sigma(kernel, nodes.shape), features
    )


def _resolve_sigma(kernel: GaussianKernel, shape: Sequence[int]) -> tuple[float, ...]:
    return tuple(max(width, MIN_SIGMA) for width in broadcast_widths(kernel.sigma, len(shape), "sigma", "spatial axis"))


def _check_probabilities(values: torch.Tensor) -> None:
    if not values.numel():
        return
    low, high = map(float, values.aminmax())
    if not (low >= -RANGE_TOLERANCE and high <= 1 + RANGE_TOLERANCE):
        actual = "NaN" if math.isnan(low) else f"{low:.4g} to {high:.4g}; apply a softmax to logits first"
        raise ValueError(f"expected probabilities from 0 to 1, got {actual}")
    low, high = map(float, values.sum(0).aminmax())
    if max(1 - low, high - 1) > SUM_TOLERANCE:
        raise ValueError(f"expected the classes, in the first axis, to sum to 1, got sums from {low:.3g} to {high:.3g}")
