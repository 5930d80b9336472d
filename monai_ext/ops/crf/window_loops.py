"""The Numba kernels of `window`, which process the flattened grid in blocks. Import this module lazily.

A pass is memory-bound, so each weight is stored in 16 bits, as the square root of its ratio to an upper bound.
"""

from typing import Any, NamedTuple

import numpy as np

from monai_ext.ops.simd import compile_kernel, full, inline_kernel, load, sqrt, store

WIDTH = 64  # the cells per block, which form one SIMD vector
MAX_CODE = 65535


class Pairs(NamedTuple):
    blocks: np.ndarray  # indices of the blocks that contain a node
    offsets: np.ndarray
    spatial: np.ndarray  # (terms, offsets)
    features: np.ndarray  # (channels, length), concatenated over the terms
    channels: np.ndarray  # term k has channels[k] to channels[k + 1]


class Weights(NamedTuple):
    """A weight is ``codes ** 2 * units``."""

    codes: np.ndarray  # (slots, offsets, WIDTH)
    units: np.ndarray  # (offsets,)
    norms: np.ndarray  # (terms, length): sqrt(weight / degree), and 0 where there is no node
    cached_count: int  # the number of blocks with a dedicated slot in `codes`


@inline_kernel
def _compute_similarity(features: np.ndarray, first: int, last: int, start: int, neighbor: int) -> Any:
    """Return the feature factor over channels `first` to `last`, between the blocks at `start` and `neighbor`."""
    if first == last:
        return full(WIDTH, 1)
    square = full(WIDTH, 0)
    for channel in range(first, last):
        difference = load(features, (channel, start), WIDTH) - load(features, (channel, neighbor), WIDTH)
        square = square + difference * difference
    # exp(-square / 2) to within 1e-5, as the 32nd power of a short series.
    x = min(square, 40) * (-1 / 64)
    power = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24))))
    for _ in range(5):
        power = power * power
    return power


@compile_kernel
def add_degrees(pairs: Pairs, present: np.ndarray, totals: np.ndarray, first: int, last: int) -> None:
    """Add each kernel's sum over a node and its neighbors to the (terms, length) `totals`."""
    blocks, offsets, spatial, features, channels = pairs
    for block in blocks[first:last]:
        start = block * WIDTH
        for term in range(len(spatial)):
            total = local = load(present, (start,), WIDTH)
            for step in range(len(offsets)):
                neighbor = start + offsets[step]
                affinity = _compute_similarity(features, channels[term], channels[term + 1], start, neighbor)
                affinity = affinity * (spatial[term, step] * local * load(present, (neighbor,), WIDTH))
                total = total + affinity
                store(totals, (term, neighbor), load(totals, (term, neighbor), WIDTH) + affinity)
            store(totals, (term, start), load(totals, (term, start), WIDTH) + total)


@compile_kernel
def encode_weights(pairs: Pairs, weights: Weights, first: int, last: int, slot: int) -> None:
    """Compute the weights of blocks `first` to `last`, and store them in ``weights.codes`` starting at `slot`."""
    (blocks, offsets, spatial, features, channels), (codes, units, norms, _) = pairs, weights
    for index in range(last - first):
        start = blocks[first + index] * WIDTH
        for step in range(len(offsets)):
            neighbor, total = start + offsets[step], full(WIDTH, 0)
            for term in range(len(norms)):
                scale = spatial[term, step] * load(norms, (term, start), WIDTH) * load(norms, (term, neighbor), WIDTH)
                similarity = _compute_similarity(features, channels[term], channels[term + 1], start, neighbor)
                total = total + scale * similarity
            store(codes, (slot + index, step, 0), min(sqrt(total * (1 / units[step])) + 0.5, MAX_CODE))


@compile_kernel
def scatter_values(values: np.ndarray, positions: np.ndarray, sent: np.ndarray) -> np.ndarray:
    """Write (channels, nodes) `values` to `positions` of `sent`, and return which blocks contain a nonzero value."""
    is_active = np.zeros(sent.shape[1] // WIDTH, np.bool_)
    for channel in range(len(values)):
        for node in range(len(positions)):
            sent[channel, positions[node]] = values[channel, node]
            if values[channel, node] != 0:
                is_active[positions[node] // WIDTH] = True
    return is_active


@compile_kernel
def exchange_messages(
    pairs: Pairs, weights: Weights, buffers: np.ndarray, is_active: np.ndarray, first: int, last: int, scratch_slot: int
) -> None:
    """Add the neighbors' weighted values in ``buffers[0]`` to ``buffers[1]``, in both directions for each pair.

    Blocks whose weights are not cached reuse the slot `scratch_slot`.
    """
    blocks, offsets, codes, units = pairs.blocks, pairs.offsets, weights.codes, weights.units
    sent, received = buffers[0], buffers[1]
    for index in range(first, last):
        start, is_sender = blocks[index] * WIDTH, is_active[blocks[index]]
        is_encoded = index < weights.cached_count
        slot = index if is_encoded else scratch_slot
        for channel in range(len(sent)):
            local, total = load(sent, (channel, start), WIDTH), full(WIDTH, 0)
            for step in range(len(offsets)):
                neighbor = start + offsets[step]
                if not (is_sender or is_active[neighbor // WIDTH] or is_active[neighbor // WIDTH + 1]):
                    continue
                if not is_encoded:
                    encode_weights(pairs, weights, index, index + 1, slot)
                    is_encoded = True
                code = load(codes, (slot, step, 0), WIDTH)
                weight = code * code * units[step]
                total = total + weight * load(sent, (channel, neighbor), WIDTH)
                if is_sender:
                    store(received, (channel, neighbor), load(received, (channel, neighbor), WIDTH) + weight * local)
            store(received, (channel, start), load(received, (channel, start), WIDTH) + total)


@compile_kernel
def gather_messages(received: np.ndarray, positions: np.ndarray, result: np.ndarray) -> None:
    """Add `received` at `positions` to the (channels, nodes) `result`, and reset it to 0."""
    for channel in range(len(result)):
        for node in range(len(positions)):
            result[channel, node] += received[channel, positions[node]]
            received[channel, positions[node]] = 0
