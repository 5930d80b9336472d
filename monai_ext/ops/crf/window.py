"""Exact filtering for narrow kernels: each node is connected to every node in a window around it.

All kernels are summed into one weight per pair. Weights are cached up to `MAX_WEIGHT_BYTES`; the rest are recomputed in
each pass, which bounds the memory without changing the result.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from monai_ext.ops.crf.graph import TRUNCATION_SIGMAS, Nodes, Term, compute_radii

MAX_WEIGHT_BYTES = 2**29
MIN_PARTITION_PAIRS, MAX_PARTITIONS = 2**21, 16  # the minimum pairs per partition, and the maximum partition count
CHUNK_PAIRS = 2**21  # the pairs that the torch implementation processes at a time


class Window:
    """The grid, padded and flattened, so that every neighbor has a fixed offset and none wraps around.

    Attributes:
        positions: each node's index in the flattened grid of `length` cells.
        offsets: the positive neighbor offsets. The negative ones are symmetric.
        spatial: (terms, offsets), each kernel's spatial factor.
    """

    def __init__(self, nodes: Nodes, terms: Sequence[Term]) -> None:
        max_radii = np.max([compute_radii(term.sigma, nodes.shape) for term in terms], axis=0)
        padded = max_radii + nodes.shape
        strides = np.array([math.prod(padded[axis + 1 :]) for axis in range(len(padded))])
        # The last axis varies slowest: writes that overlap the previous one would stall the processor.
        steps = np.indices(tuple(2 * max_radii[::-1] + 1)).reshape(len(max_radii), -1)[::-1].T - max_radii
        squares = np.stack([((steps / term.sigma) ** 2).sum(1) for term in terms])
        is_in_window = (squares.min(0) <= TRUNCATION_SIGMAS**2) & (steps @ strides > 0)
        self.offsets, self.spatial = steps[is_in_window] @ strides, np.exp(-0.5 * squares[:, is_in_window])
        margin = int(max_radii @ strides)
        self.length = int(math.prod(padded)) + 2 * margin
        self.positions = torch.full_like(nodes.cells, margin)
        for axis, stride in enumerate(strides.tolist()):
            self.positions += nodes.get_coordinates(axis) * stride


class CompiledWindowFilter:
    """The Numba implementation. It stores each pair once, and skips blocks that have no node or only zeros."""

    def __init__(self, nodes: Nodes, terms: Sequence[Term]) -> None:
        from monai_ext.ops.crf import window_loops as loops

        window = Window(nodes, terms)
        self.positions = window.positions.numpy()
        self.length = (window.length // loops.WIDTH + 2) * loops.WIDTH
        features = torch.cat([term.features for term in terms]).numpy()
        present = self._scatter_nodes(np.ones((1, len(self.positions)), np.float32))[0]
        self.pairs = loops.Pairs(
            blocks=np.flatnonzero(present.reshape(-1, loops.WIDTH).any(1)),
            offsets=window.offsets,
            spatial=window.spatial.astype(np.float32, order="C"),
            features=self._scatter_nodes(features),
            channels=np.cumsum([0, *(len(term.features) for term in terms)]),
        )
        block_count, offset_count = len(self.pairs.blocks), len(window.offsets)
        # A partition is longer than a window, so non-adjacent partitions never write to the same cell.
        block_pairs = loops.WIDTH * max(offset_count, 1)
        min_block_count = max(window.offsets.max(initial=0) // loops.WIDTH + 2, MIN_PARTITION_PAIRS // block_pairs)
        partition_count = int(np.clip(block_count // min_block_count, 1, MAX_PARTITIONS))
        self.bounds = [block_count * partition // partition_count for partition in range(partition_count + 1)]

        norms = np.zeros((len(terms), self.length), np.float32)
        self._run_partitions(lambda first, last, _: loops.add_degrees(self.pairs, present, norms, first, last))
        self_weights = np.array([[float(term.weight)] for term in terms], np.float32) / norms.take(self.positions, 1)
        self.self_weights, norms[:, self.positions] = self_weights.sum(0), np.sqrt(self_weights)
        units = np.maximum(self_weights.max(1) @ window.spatial / loops.MAX_CODE**2, 1e-30).astype(np.float32)
        cached_count = min(block_count, MAX_WEIGHT_BYTES // (2 * block_pairs))
        codes = np.empty((cached_count + partition_count, offset_count, loops.WIDTH), np.uint16)
        self.weights = loops.Weights(codes, units, norms, cached_count)
        encode = partial(loops.encode_weights, self.pairs, self.weights)
        self._run_partitions(lambda first, last, _: encode(first, min(last, cached_count), first))
        self.buffers = np.zeros((2, 0, self.length), np.float32)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        from monai_ext.ops.crf import window_loops as loops

        if self.buffers.shape[1] != len(values):
            self.buffers = np.zeros((2, len(values), self.length), np.float32)
        array = values.contiguous().numpy()
        is_active, result = loops.scatter_values(array, self.positions, self.buffers[0]), array * self.self_weights
        exchange = partial(loops.exchange_messages, self.pairs, self.weights, self.buffers, is_active)
        self._run_partitions(
            lambda first, last, partition: exchange(first, last, self.weights.cached_count + partition)
        )
        loops.gather_messages(self.buffers[1], self.positions, result)
        return torch.from_numpy(result)

    def _run_partitions(self, job: Callable[[int, int, int], None]) -> None:
        """Call ``job(first_block, last_block, partition)`` in a temporary pool with torch's thread count."""
        partitions = [(first, last, partition) for partition, (first, last) in enumerate(pairwise(self.bounds))]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            run = pool.map if len(partitions) > 2 and torch.get_num_threads() > 1 else map
            for independent in (partitions[::2], partitions[1::2]):
                list(run(lambda partition: job(*partition), independent))

    def _scatter_nodes(self, values: np.ndarray) -> np.ndarray:
        flattened = np.zeros((len(values), self.length), np.float32)
        for row, channel in zip(flattened, values, strict=True):
            row[self.positions] = channel
        return flattened


class TorchWindowFilter:
    """The torch implementation, for other devices and for autograd."""

    def __init__(self, nodes: Nodes, terms: Sequence[Term]) -> None:
        window, count, device = Window(nodes, terms), len(nodes.cells), nodes.cells.device
        self.terms, self.positions = terms, window.positions
        self.offsets = torch.from_numpy(np.concatenate([[0], window.offsets, -window.offsets])).to(device)
        spatial = np.hstack([np.ones((len(terms), 1)), window.spatial, window.spatial])
        self.spatial = torch.from_numpy(spatial).to(terms[0].features)
        # Cells that are not nodes index an extra column of zeros.
        self.node_indices = torch.full((window.length,), count, device=device)
        self.node_indices[self.positions] = torch.arange(count, device=device)
        self.features = [pad(term.features, (0, 1)) for term in terms]
        size = max(CHUNK_PAIRS // len(self.offsets), 1)
        self.chunks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        degrees = torch.cat([_call_checkpointed(self._compute_degrees, chunk) for chunk in self.chunks], 1)
        self.norms = pad(degrees.rsqrt(), (0, 1))
        cached_chunks = self.chunks[: MAX_WEIGHT_BYTES // (self.spatial.element_size() * size * len(self.offsets))]
        self.weights = {chunk.start: _call_checkpointed(self._compute_weights, chunk) for chunk in cached_chunks}

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        values = pad(values, (0, 1))
        return torch.cat([_call_checkpointed(self._compute_messages, chunk, values) for chunk in self.chunks], 1)

    def _get_neighbors(self, chunk: slice) -> torch.Tensor:
        return self.node_indices[self.positions[chunk, None] + self.offsets]

    def _compute_affinities(self, chunk: slice, neighbors: torch.Tensor) -> torch.Tensor:
        squares = [(features[:, chunk, None] - features[:, neighbors]).square().sum(0) for features in self.features]
        return torch.exp(-0.5 * torch.stack(squares)) * self.spatial[:, None]

    def _compute_degrees(self, chunk: slice) -> torch.Tensor:
        neighbors = self._get_neighbors(chunk)
        return (self._compute_affinities(chunk, neighbors) * (neighbors < len(self.positions))).sum(2)

    def _compute_weights(self, chunk: slice) -> torch.Tensor:
        neighbors = self._get_neighbors(chunk)
        scales = torch.stack([term.weight for term in self.terms])[:, None] * self.norms[:, chunk]
        return (scales[..., None] * self._compute_affinities(chunk, neighbors) * self.norms[:, neighbors]).sum(0)

    def _compute_messages(self, chunk: slice, values: torch.Tensor) -> torch.Tensor:
        weights = self.weights[chunk.start] if chunk.start in self.weights else self._compute_weights(chunk)
        return (values[:, self._get_neighbors(chunk)] * weights).sum(2)


def _call_checkpointed(function: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    """Call `function` with gradient checkpointing, or autograd would keep every pair's values of every pass."""
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
