"""Run a 3D network over volumes of any size, spacing and orientation."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer, SimpleInferer
from monai.utils import convert_to_dst_type
from torch.nn import functional

from monai_ext.data import InputError, VolumeView
from monai_ext.data.views.volumes import split_into_slabs
from monai_ext.inferers.segmentation.cpu_convolutions import CpuConvolutions
from monai_ext.ops import SlabResampler
from monai_ext.transforms import MostLikelyClass
from monai_ext.transforms.segmentation.most_likely import choose_index_dtype

__all__ = ["VolumeInferer"]


BLENDING_SIGMA = 0.125  # as a fraction of the window length
MAX_WINDOW_STRETCH = 1.5  # an axis up to this many windows long is predicted in one window
BATCH_VOXELS = 2**18  # keeps the feature maps below the allocator's mmap threshold
MAX_FLOAT32_VALUES = 2**26
Window = tuple[slice, torch.Tensor]  # the range along one axis, and its blending weights


class VolumeInferer(Inferer):
    """Predict class probabilities on the grid of (B, C, X, Y, Z) volumes, from Gaussian-blended logits.

    The network receives the volume in RAS order and at `spacing`. MONAI's ``SlidingWindowInferer`` holds that copy and
    its whole result in memory; this inferer resamples, predicts and writes one row of windows at a time. Probabilities
    with more than 2^26 values are returned as float16.

    Args:
        window: the size of the training patch, in RAS order. A shorter axis is padded.
        spacing: see `VolumeView.working_size`.
        overlap: the minimum overlap of neighboring windows, as a fraction.
        mirror_axes: average over every combination of flips along these axes, counted from 0.
        classes_only: return class indices, (B, 1, X, Y, Z), without allocating the probabilities of the whole
            volume.
        fill: the padding value.
        trained_voxels: the voxel count of the largest training volume.
        forward: calls the network on a batch of windows.
        max_size_ratio: an input with more than this many times `trained_voxels` raises `InputError`.
        window_voxels: enlarge the windows to about this many voxels, which saves most of their overlap. It suits
            convolutional networks with batch norm, whose output does not depend on the window's size; see
            `choose_window_voxels`.
        mirror_pairs: pairs of class indices that a flip along axis 0 exchanges. That axis is added to `mirror_axes`.
    """

    def __init__(
        self,
        window: Sequence[int],
        spacing: Sequence[Sequence[float]] | None = None,
        overlap: float = 0.25,
        mirror_axes: Sequence[int] = (),
        classes_only: bool = False,
        fill: float = 0.0,
        trained_voxels: float = math.inf,
        forward: Inferer | None = None,
        max_size_ratio: float = 8.0,
        window_voxels: int | None = None,
        mirror_pairs: Sequence[Sequence[int]] = (),
    ) -> None:
        if not 0 <= overlap <= 0.9:
            raise InputError(f"overlap must be from 0 to 0.9, got {overlap!r}")
        self.window, self.spacing, self.overlap, self.classes_only = window, spacing, overlap, classes_only
        self.fill, self.trained_voxels, self.forward = fill, trained_voxels, forward or SimpleInferer()
        self.max_size_ratio, self.window_voxels = max_size_ratio, window_voxels
        self.mirrored_classes = {left: right for pair in mirror_pairs for left, right in itertools.permutations(pair)}
        axes = [axis + 2 for axis in (sorted({0, *mirror_axes}) if mirror_pairs else mirror_axes)]
        self.flips = [flip for count in range(1, len(axes) + 1) for flip in itertools.combinations(axes, count)]

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
        for image in inputs:
            self._check_size(image)
        results = [self._predict_volume(image, network) for image in inputs]
        result = results[0][None] if len(results) == 1 else torch.stack(results)
        return convert_to_dst_type(result, inputs, dtype=result.dtype)[0]

    def _check_size(self, image: torch.Tensor) -> None:
        size_ratio = math.prod(VolumeView.of(image).working_size(self.spacing)) / self.trained_voxels
        if size_ratio > self.max_size_ratio:
            name = getattr(image, "meta", {}).get("filename_or_obj", "the volume")
            raise InputError(
                f"{name}: is {size_ratio:.0f} times as large as any training volume, so it contains anatomy that the "
                "model has not seen; check its voxel size and crop it likewise, or set "
                f"inferer#max_size_ratio={math.ceil(size_ratio)}"
            )

    def _predict_volume(self, image: torch.Tensor, network: Callable) -> torch.Tensor:
        view = VolumeView.of(image)
        size = view.working_size(self.spacing)
        output_resampler, result, written_rows = SlabResampler(size, view.size), None, 0
        retained_rows = math.ceil(size[0] / view.size[0]) + 1
        for offset, logits in self._accumulate_logits(image, view, size, network, retained_rows):
            class_count = len(logits)
            if result is None:
                float_dtype = choose_float_dtype(class_count * math.prod(view.size))
                dtype = choose_index_dtype(class_count) if self.classes_only else float_dtype
                result = logits.new_empty(1 if self.classes_only else class_count, *image.shape[1:], dtype=dtype)
            ready_rows = output_resampler.rows_ready(offset + logits.shape[1])
            values_per_row = class_count * max(math.prod(size), math.prod(view.size)) / view.size[0]
            for rows in split_into_slabs(written_rows, ready_rows, values_per_row):
                first, last = output_resampler.rows_needed(rows.start, rows.stop)
                slab = logits[:, first - offset : last - offset].float()
                if not self.classes_only:
                    slab = output_resampler(slab.softmax(0), rows.start, rows.stop)
                elif size == view.size:
                    slab = torch.as_tensor(MostLikelyClass()(slab))
                else:
                    slab = _resample_classes(slab, output_resampler, rows)
                view.write(result, rows.start, slab)
            written_rows = ready_rows
        assert result is not None
        return result

    def _plan_windows(self, size: Sequence[int]) -> list[list[Window]]:
        if self.window_voxels is None:
            axes = zip(size, self.window, strict=True)
            lengths = [length if length <= MAX_WINDOW_STRETCH * window else window for length, window in axes]
        else:
            lengths = _choose_window_lengths(size, self.window, self.window_voxels, self.overlap)
        return [_distribute_windows(*pair, self.overlap) for pair in zip(size, lengths, strict=True)]

    def _accumulate_logits(
        self, image: torch.Tensor, view: VolumeView, size: list[int], network: Callable, retained_rows: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """After each row of windows, yield the row offset and the blended logits that no later window overlaps.

        The last `retained_rows` rows are yielded again with the next slab, for resampling across the boundary.
        """
        row_windows, *plane_windows = self._plan_windows(size)
        sums, offset = None, 0
        for index, (rows, row_weights) in enumerate(row_windows):
            slab = view.resampled(image, size, rows)
            for region, weights, logits in self._predict_window_row(slab, plane_windows, network):
                if sums is None:  # the class count is known only after the first prediction
                    shape = (len(logits), min(size[0], logits.shape[1] + retained_rows), *size[1:])
                    sums = logits.new_zeros(shape, dtype=choose_float_dtype(math.prod(shape)))
                weights = row_weights.to(logits.device)[:, None, None] * weights.to(logits.device)
                sums[(slice(None), slice(rows.start - offset, rows.stop - offset), *region)].addcmul_(logits, weights)
            assert sums is not None
            finished_end = row_windows[index + 1][0].start if rows.stop < size[0] else size[0]
            yield offset, sums[:, : finished_end - offset]
            if finished_end < size[0] and (shift := finished_end - retained_rows - offset) > 0:
                for start in range(0, sums.shape[1] - shift, shift):  # source and target must not overlap
                    source_rows = sums[:, start + shift : start + 2 * shift]
                    for target, source in zip(sums[:, start : start + source_rows.shape[1]], source_rows, strict=True):
                        target.copy_(source)
                sums[:, -shift:] = 0
                offset += shift

    def _predict_window_row(
        self, slab: torch.Tensor, plane_windows: Sequence[list[Window]], network: Callable
    ) -> Iterator[tuple[tuple[slice, slice], torch.Tensor, torch.Tensor]]:
        """Yield the region of each window in `slab`, its weights along the last two axes, and its logits."""
        windows = list(itertools.product(*plane_windows))
        batch_size = max(1, BATCH_VOXELS // max(math.prod(self.window), self.window_voxels or 0))
        for start in range(0, len(windows), batch_size):
            batch = windows[start : start + batch_size]
            logits = self._predict_logits(torch.stack([slab[..., y, z] for (y, _), (z, _) in batch]), network)
            for ((y, y_weights), (z, z_weights)), window_logits in zip(batch, logits, strict=True):
                yield (y, z), torch.outer(y_weights, z_weights), window_logits

    def _predict_logits(self, windows: torch.Tensor, network: Callable) -> torch.Tensor:
        size = windows.shape[2:]
        padding_totals = [max(0, required - length) for required, length in zip(self.window, size, strict=True)]
        padding = [side for gap in padding_totals[::-1] for side in (gap // 2, gap - gap // 2)]
        padded = functional.pad(windows, padding, value=self.fill) if any(padding) else windows
        with CpuConvolutions():
            mean = self.forward(padded, network)
            for count, flip in enumerate(self.flips, 2):
                logits = self.forward(padded.flip(flip), network).flip(flip)
                if self.mirrored_classes and 2 in flip:
                    logits = logits[:, [self.mirrored_classes.get(index, index) for index in range(logits.shape[1])]]
                mean = mean.lerp(logits, 1 / count)
        unpadded = (slice(gap // 2, gap // 2 + length) for gap, length in zip(padding_totals, size, strict=True))
        return mean[(..., *unpadded)]


def _resample_classes(logits: torch.Tensor, resampler: SlabResampler, rows: slice) -> torch.Tensor:
    """Compute the most likely class of resampled probabilities. Between background voxels, it is the background."""
    is_foreground = (logits[1:].amax(0) > logits[0]).any(0)
    region = [resampler.find_affected_range(axis, is_foreground.any(2 - axis)) for axis in (1, 2)]
    shape = (1, rows.stop - rows.start, *resampler.target[1:])
    classes = logits.new_zeros(shape, dtype=choose_index_dtype(len(logits)))
    if is_foreground.any():
        probabilities = resampler(logits.softmax(0), rows.start, rows.stop, region)
        classes[:, :, *region] = torch.as_tensor(MostLikelyClass()(probabilities))
    return classes


def _choose_window_lengths(size: Sequence[int], minimum: Sequence[int], max_voxels: int, overlap: float) -> list[int]:
    """Divide `size` into ever more equal windows along their relatively longest axis, until one has `max_voxels`."""
    counts, lengths, minimum_lengths = np.ones(3), np.array(size), np.maximum(minimum, 2)
    while lengths.prod() > max_voxels and (lengths > minimum_lengths).any():
        counts[np.argmax(lengths / minimum_lengths)] += 1
        # One more voxel compensates for the rounding of the step between windows.
        lengths = np.ceil(size / (1 + (counts - 1) * (1 - overlap))) + 1
        lengths = np.minimum(np.maximum(lengths, minimum_lengths), size).astype(int)
    return lengths.tolist()


def _distribute_windows(length: int, window: int, overlap: float) -> list[Window]:
    """Distribute windows evenly along one axis, with blending weights that sum to 1 at every position."""
    window_count = math.ceil((length - window) / max(1, int(window * (1 - overlap)))) + 1
    starts = np.linspace(0, length - window, window_count).round().astype(int).tolist()
    regions = [slice(start, start + window) for start in starts]
    gaussian = torch.exp(-0.5 * ((torch.arange(window) - (window - 1) / 2) / (BLENDING_SIGMA * window)) ** 2)
    total = torch.zeros(length)
    for region in regions:
        total[region] += gaussian
    return [(region, gaussian / total[region]) for region in regions]


def choose_float_dtype(value_count: int) -> torch.dtype:
    """Choose float32, or float16 for a tensor with more than `MAX_FLOAT32_VALUES` values."""
    return torch.float32 if value_count <= MAX_FLOAT32_VALUES else torch.float16
