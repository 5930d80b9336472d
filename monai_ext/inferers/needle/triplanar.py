"""Dense inference with a `TriplanarCNN`, without extracting a patch per voxel."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from monai.inferers import Inferer
from torch import nn
from torch.nn import functional

from monai_ext.data import InputError
from monai_ext.networks.needle.layers import FoldedConv, convert_to_channels_last
from monai_ext.networks.needle.triplanar import TriplanarCNN
from monai_ext.ops.needle.grids import VIEW_AXES, crop_with_margin, find_bounding_box, orthogonal_planes

__all__ = ["TriplanarInferer"]

BLOCK_SIZE, FINE_BLOCK_SIZE = 96, 24
BATCH_PIXELS = 2**15  # keeps a layer's output in the CPU cache
MAX_PATCHES = 768  # above this voxel count, dense inference of a fine block is faster
PATCH_BATCH_SIZE = 128
BACKGROUND_LOGIT = 12.0


class TriplanarInferer(Inferer):
    """Predict logits (B, K, X, Y, Z) for volumes (B, C, X, Y, Z), equal to the network's on each voxel's planes.

    The planes of neighboring voxels overlap, so each view's filters run once per slice, with strides converted to
    dilation. The first dense layer is linear, so it is computed as the sum of one convolution per view.

    Args:
        step: stride of a coarse-to-fine search. Above 1, a lattice of every `step`-th voxel is classified first, then
            the neighborhoods of its positive voxels. Those get their exact logits; the others are set to class 0.
        threshold: minimum foreground probability of a positive lattice voxel.
        fill: padding value outside the volume.
    """

    def __init__(self, step: int = 1, threshold: float = 0.05, fill: float = 0.0) -> None:
        if not (isinstance(step, int) and step >= 1 and 0 <= threshold <= 1):
            raise InputError(f"step must be a positive integer and threshold in [0, 1]; got {step} and {threshold}")
        self.step, self.threshold, self.fill = step, threshold, fill

    @torch.no_grad()
    def __call__(self, inputs: torch.Tensor, network: Any, wanted: torch.Tensor | None = None) -> torch.Tensor:  # type: ignore[override]
        """Predict only the voxels of the boolean (X, Y, Z) mask `wanted`, if given. The others are set to class 0."""
        volumes, wanted, logits = prepare_inference(inputs, network.out_channels, wanted)
        for volume, result in zip(volumes, logits, strict=True):
            if self.step == 1:
                self._classify_lattice(volume, network, wanted, result, 1)
            else:
                candidates = self._find_candidate_voxels(volume, network, wanted) & wanted
                self._classify_candidates(volume, network, candidates, result)
        return logits

    def _classify_lattice(
        self, volume: torch.Tensor, network: TriplanarCNN, requested: torch.Tensor, result: torch.Tensor, step: int
    ) -> None:
        """Write the logits of the `requested` points of a lattice into `result`."""
        if requested.any():
            for block in _split_blocks(find_bounding_box(requested), BLOCK_SIZE):
                if requested[block].any():
                    box = [slice(interval.start * step, (interval.stop - 1) * step + 1) for interval in block]
                    padded = crop_with_margin(volume, box, network.size // 2, self.fill)
                    _classify_block(padded, network, requested[block], result[:, *block], step)

    def _find_candidate_voxels(
        self, volume: torch.Tensor, network: TriplanarCNN, requested: torch.Tensor
    ) -> torch.Tensor:
        step = self.step
        lattice = requested[::step, ::step, ::step]
        logits = create_background_logits(volume, network.out_channels, lattice.shape)
        self._classify_lattice(volume, network, lattice, logits, step)
        candidates = torch.zeros_like(requested)
        candidates[::step, ::step, ::step] = lattice & (1 - logits.softmax(0)[0] >= self.threshold)
        for axis, _ in itertools.product(range(3), range(step - 1)):
            rows = candidates.movedim(axis, 0)
            previous = rows.clone()
            rows[1:] |= previous[:-1]
            rows[:-1] |= previous[1:]
        return candidates

    def _classify_candidates(
        self, volume: torch.Tensor, network: TriplanarCNN, candidates: torch.Tensor, result: torch.Tensor
    ) -> None:
        for block in _split_blocks([slice(0, side) for side in candidates.shape], FINE_BLOCK_SIZE):
            if candidates[block].count_nonzero() > MAX_PATCHES:
                padded = crop_with_margin(volume, block, network.size // 2, self.fill)
                _classify_block(padded, network, candidates[block], result[:, *block], 1)
                candidates[block] = False
        for centers in candidates.nonzero().split(PATCH_BATCH_SIZE) if candidates.any() else ():
            planes = orthogonal_planes(volume, centers, network.size, self.fill)
            result[:, *centers.T] = network(planes).T.to(result)


def prepare_inference(
    inputs: torch.Tensor, class_count: int, requested: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return `inputs` as a plain Tensor, the mask of requested voxels, and logits initialized to class 0."""
    if inputs.ndim != 5:
        raise ValueError(f"inputs must have shape (B, C, X, Y, Z), got {tuple(inputs.shape)}")
    volumes = inputs.as_subclass(torch.Tensor)
    if requested is None:
        requested = volumes.new_ones(volumes.shape[2:], dtype=torch.bool)
    logits = create_background_logits(volumes, class_count, (len(volumes), *requested.shape))
    return volumes, requested.to(volumes.device), logits.movedim(0, 1)


def create_background_logits(like: torch.Tensor, class_count: int, shape: Sequence[int]) -> torch.Tensor:
    """Create (class_count, *shape) logits that predict class 0 with high confidence."""
    logits = like.new_zeros(class_count, *shape)
    logits[0] = BACKGROUND_LOGIT
    return logits


def _split_blocks(box: Sequence[slice], max_length: int) -> Iterator[tuple[slice, ...]]:
    """Split `box` into nearly equal blocks with sides of at most `max_length`."""
    intervals = []
    for interval in box:
        length = interval.stop - interval.start
        count = -(-length // max_length)
        intervals.append([slice(*(interval.start + length * end // count for end in (n, n + 1))) for n in range(count)])
    return itertools.product(*intervals)


def _classify_block(
    padded: torch.Tensor, network: Any, requested: torch.Tensor, result: torch.Tensor, step: int
) -> None:
    first_layer, margin, feature_size = network.head[0], network.size // 2, network.feature_size
    kernels = first_layer.weight.reshape(first_layer.out_features, 3, -1, feature_size, feature_size)
    device_type = padded.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else padded.dtype
    hidden = first_layer.bias.to(dtype).repeat(*requested.shape, 1)
    for view, order in enumerate(VIEW_AXES):
        slices = padded.permute(order[0] + 1, 0, order[1] + 1, order[2] + 1)[margin::step]
        view_requested, sums = requested.permute(order), hidden.permute(*order, 3)
        kernel = kernels[:, view].to(hidden.dtype).contiguous(memory_format=torch.channels_last)
        batch_size = max(1, BATCH_PIXELS // (slices.shape[2] * slices.shape[3]))
        for start in range(0, len(view_requested), batch_size):
            batch = slice(start, min(start + batch_size, len(view_requested)))
            if view_requested[batch].any():
                # The size is rounded, because the CPU backend recompiles its convolutions for each new size.
                rows, columns = find_bounding_box(view_requested[batch].any(0), multiple=16)
                window = [slice(span.start * step, (span.stop - 1) * step + network.size) for span in (rows, columns)]
                bank = network.banks[view % len(network.banks)]
                contribution = _compute_view_contribution(slices[batch, :, *window], bank, kernel, step)
                sums[batch, rows, columns] += contribution.permute(0, 2, 3, 1)
    remaining_layers, batch_size = network.head[1:], max(1, BATCH_PIXELS // requested[0].numel())
    for start in range(0, len(hidden), batch_size):
        batch = slice(start, start + batch_size)
        result[:, batch] = remaining_layers(hidden[batch]).movedim(-1, 0).where(requested[batch], result[:, batch])


def _compute_view_contribution(
    maps: torch.Tensor, bank: nn.Sequential, kernel: torch.Tensor, step: int
) -> torch.Tensor:
    """Compute one view's contribution to the first dense layer, at every `step`-th pixel of the slices `maps`."""
    maps, dilation = convert_to_channels_last(maps), 1
    for layer in bank:
        stride: Any = layer.stride
        # Subsample as soon as all later layers read only lattice pixels.
        skip = step if dilation * stride % step == 0 else 1
        if isinstance(layer, FoldedConv):
            maps = layer.convolve_folded(maps, skip, dilation)
        else:
            maps = _apply_dilated_max_pool(maps, layer.kernel_size, dilation)[:, :, ::skip, ::skip]  # type: ignore[arg-type]
        dilation, step = dilation * stride // skip, step // skip
    return functional.conv2d(maps, kernel, None, step, 0, dilation)


def _apply_dilated_max_pool(maps: torch.Tensor, window: int, dilation: int) -> torch.Tensor:
    """Max-pool with stride 1 by window doubling on each axis. torch's version also computes indices, and is slower."""
    for axis in (2, 3):
        covered = 1
        while covered < window:
            shift = min(covered, window - covered)
            length = maps.shape[axis] - shift * dilation
            maps = torch.maximum(maps.narrow(axis, 0, length), maps.narrow(axis, shift * dilation, length))
            covered += shift
    return maps
