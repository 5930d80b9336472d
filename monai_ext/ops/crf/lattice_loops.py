"""The Numba kernels of `lattice`. Import this module lazily, because Numba is slow to import."""

from collections.abc import Callable
from functools import cache

import numpy as np

from monai_ext.ops.simd import compile_kernel, full, inline_kernel, load, store

EMPTY = -1
BATCH_SIZE = 256  # nodes that are transposed to channels-last at a time


@inline_kernel
def _find_slot(table: np.ndarray, keys: np.ndarray, key: int) -> int:
    """Return the slot of the open-addressing `table` that holds the vertex index of `key`, or an empty slot."""
    last = len(table) - 1
    slot = (key >> 32) & last
    while table[slot] != EMPTY and keys[table[slot]] != key:
        slot = (slot + 1) & last
    return slot


@compile_kernel
def _grow_table(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash table and a key array of twice the capacity, with the first `count` keys reinserted."""
    table, new_keys = np.full(4 * len(keys), EMPTY, np.int32), np.empty(2 * len(keys), np.int64)
    for vertex in range(count):
        new_keys[vertex] = keys[vertex]
        table[_find_slot(table, new_keys, keys[vertex])] = vertex
    return table, new_keys


@inline_kernel
def _find_simplex(
    points: np.ndarray, node: int, basis: np.ndarray, origin: np.ndarray, remainder: np.ndarray, order: np.ndarray
) -> None:
    """Split a point into a lattice `origin` and a `remainder`, and sort the axes into `order` by the remainder."""
    size, excess = len(basis), 0
    for axis in range(size):
        elevated = 0.0
        for dimension in range(size - 1):
            elevated += basis[axis, dimension] * points[dimension, node]
        origin[axis] = np.floor(elevated + 0.5)
        remainder[axis] = elevated - origin[axis]
        excess += origin[axis]
    for axis in range(size):
        rank = excess
        for other in range(size):
            rank += (remainder[other] > remainder[axis]) | ((remainder[other] == remainder[axis]) & (other < axis))
        # Rounding can leave the zero-sum plane: correct the coordinates with the largest rounding error.
        order[size - 1 - rank + size * ((rank >= size) - (rank < 0))] = axis
    for correction in range(abs(excess)):
        axis = order[size - 1 - correction] if excess > 0 else order[correction]
        origin[axis] -= np.sign(excess)
        remainder[axis] += np.sign(excess)


@compile_kernel
def build_lattice(
    points: np.ndarray, basis: np.ndarray, multipliers: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each node's simplex vertices and barycentric weights, and the (axes, vertices, 2) neighbor indices."""
    size, node_count = len(basis), points.shape[1]
    corners, barycentric = np.empty((node_count, size), np.uint32), np.empty((node_count, size), np.float32)
    origin, remainder, order = np.empty(size, np.int64), np.empty(size), np.empty(size, np.int64)
    count = 0
    table, keys = _grow_table(np.empty(1024, np.int64), count)
    for node in range(node_count):
        while count + size > len(keys):
            table, keys = _grow_table(keys, count)
        _find_simplex(points, node, basis, origin, remainder, order)
        key, previous_remainder = 0, remainder[order[size - 1]] - 1
        for axis in range(size):
            key += origin[axis] * multipliers[axis] * size
        for corner in range(size):
            slot, axis = _find_slot(table, keys, key), order[corner]
            if table[slot] == EMPTY:
                table[slot], keys[count] = count, key
                count += 1
            corners[node, corner], barycentric[node, corner] = table[slot], remainder[axis] - previous_remainder
            key, previous_remainder = key + steps[axis], remainder[axis]
    neighbors = np.full((size, count, 2), count, np.uint32)  # a missing neighbor indexes a row of zeros
    for axis in range(size):
        for vertex in range(count):
            other = table[_find_slot(table, keys, keys[vertex] + steps[axis])]
            if other != EMPTY:
                neighbors[axis, vertex, 0], neighbors[axis, other, 1] = other, vertex
    return corners, barycentric, neighbors


@cache
def compile_lattice_filter(width: int) -> Callable[..., np.ndarray]:
    """Compile the kernel that splats, blurs and slices (channels, nodes) values, `width` channels at a time."""

    def filter_on_lattice(
        corners: np.ndarray, barycentric: np.ndarray, neighbors: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        size, count, _ = neighbors.shape
        result, batch = np.empty_like(values), np.zeros((BATCH_SIZE, width), np.float32)
        for first in range(0, len(values), width):
            channels = min(width, len(values) - first)
            table, blurred = np.zeros((count + 1, width), np.float32), np.zeros((count + 1, width), np.float32)
            for start in range(0, len(corners), BATCH_SIZE):
                node_count = min(BATCH_SIZE, len(corners) - start)
                for channel in range(channels):
                    for index in range(node_count):
                        batch[index, channel] = values[first + channel, start + index]
                for index in range(node_count):
                    value = load(batch, (index, 0), width)
                    for corner in range(size):
                        vertex = (corners[start + index, corner], 0)
                        store(table, vertex, load(table, vertex, width) + barycentric[start + index, corner] * value)
            for axis in range(size):
                for row in range(count):
                    successor, predecessor = neighbors[axis, row, 0], neighbors[axis, row, 1]
                    neighbor_sum = load(table, (successor, 0), width) + load(table, (predecessor, 0), width)
                    store(blurred, (row, 0), load(table, (row, 0), width) + 0.5 * neighbor_sum)
                table, blurred = blurred, table
            for start in range(0, len(corners), BATCH_SIZE):
                node_count = min(BATCH_SIZE, len(corners) - start)
                for index in range(node_count):
                    total = full(width, 0)
                    for corner in range(size):
                        vertex = (corners[start + index, corner], 0)
                        total = total + barycentric[start + index, corner] * load(table, vertex, width)
                    store(batch, (index, 0), total)
                for channel in range(channels):
                    for index in range(node_count):
                        result[first + channel, start + index] = batch[index, channel]
        return result

    return compile_kernel(filter_on_lattice, width)
