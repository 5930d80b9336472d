"""Numba kernels for `mix_neighbors` (four rows only) and `compute_edge_weights`, forward and backward."""

import numpy as np
from numba import njit

BLOCK_POINTS = 32  # points per block, so that their edges fit in the L1 cache


@njit(cache=True, nogil=True, fastmath=True)
def accumulate_features(features: np.ndarray, index: np.ndarray, matrix: np.ndarray, output: np.ndarray) -> None:
    """Add the weighted sums of neighbor features to `output` (N, 4, C)."""
    for point in range(index.shape[0]):
        first, second, third, fourth = output[point, 0], output[point, 1], output[point, 2], output[point, 3]
        for k in range(index.shape[1]):
            source = features[index[point, k]]
            a, b, c, d = matrix[0, point, k], matrix[1, point, k], matrix[2, point, k], matrix[3, point, k]
            for channel in range(len(source)):
                value = source[channel]
                first[channel] += a * value
                second[channel] += b * value
                third[channel] += c * value
                fourth[channel] += d * value


@njit(cache=True, nogil=True, fastmath=True)
def backpropagate_features(
    features: np.ndarray,
    index: np.ndarray,
    matrix: np.ndarray,
    grad_output: np.ndarray,
    grad_features: np.ndarray,
    grad_matrix: np.ndarray,
) -> None:
    """Accumulate into `grad_features` and overwrite `grad_matrix`, given `grad_output`."""
    for point in range(index.shape[0]):
        first, second = grad_output[point, 0], grad_output[point, 1]
        third, fourth = grad_output[point, 2], grad_output[point, 3]
        for k in range(index.shape[1]):
            source, target = features[index[point, k]], grad_features[index[point, k]]
            a, b, c, d = matrix[0, point, k], matrix[1, point, k], matrix[2, point, k], matrix[3, point, k]
            grad_a = grad_b = grad_c = grad_d = np.float32(0)
            for channel in range(len(source)):
                value = source[channel]
                p, q, r, s = first[channel], second[channel], third[channel], fourth[channel]
                target[channel] += a * p + b * q + c * r + d * s
                grad_a += p * value
                grad_b += q * value
                grad_c += r * value
                grad_d += s * value
            grad_matrix[0, point, k], grad_matrix[1, point, k] = grad_a, grad_b
            grad_matrix[2, point, k], grad_matrix[3, point, k] = grad_c, grad_d


@njit(cache=True, nogil=True, fastmath=True)
def _compute_hidden_channel(geometry: np.ndarray, lift: np.ndarray, start: int, hidden: np.ndarray) -> None:
    """Write one hidden channel's pre-activations to `hidden`, for the edges from index `start`."""
    hidden[:] = 0
    for channel in range(len(lift)):
        factor, values = lift[channel], geometry[channel, start : start + len(hidden)]
        for edge in range(len(hidden)):
            hidden[edge] += factor * values[edge]


@njit(cache=True, nogil=True, fastmath=True)
def apply_edge_layers(
    geometry: np.ndarray, lift: np.ndarray, weight: np.ndarray, output: np.ndarray, sums: np.ndarray
) -> None:
    """Add the output of the two layers to `output` (R, E), and overwrite `sums` (H, N), which may have no rows."""
    k = geometry.shape[1] // sums.shape[1]
    edge_count, block_size = geometry.shape[1], BLOCK_POINTS * k
    buffer = np.empty(block_size, np.float32)
    for start in range(0, edge_count, block_size):
        hidden = buffer[: min(block_size, edge_count - start)]
        for channel in range(len(lift)):
            _compute_hidden_channel(geometry, lift[channel], start, hidden)
            for edge in range(len(hidden)):
                hidden[edge] = max(hidden[edge], np.float32(0))
            for row in range(len(weight)):
                factor, target = weight[row, channel], output[row, start : start + len(hidden)]
                for edge in range(len(hidden)):
                    target[edge] += factor * hidden[edge]
            for point in range(len(hidden) // k if sums.size else 0):
                total = np.float32(0)
                for edge in range(point * k, point * k + k):
                    total += hidden[np.uint64(edge)]
                sums[channel, start // k + point] = total


@njit(cache=True, nogil=True, fastmath=True)
def backpropagate_edge_layers(
    geometry: np.ndarray,
    lift: np.ndarray,
    weight: np.ndarray,
    grad_output: np.ndarray,
    grad_sums: np.ndarray,
    grad_lift: np.ndarray,
    grad_weight: np.ndarray,
) -> None:
    """Accumulate into `grad_lift` and `grad_weight`. The hidden activations are recomputed."""
    k = geometry.shape[1] // grad_sums.shape[1]
    edge_count, block_size, zero = geometry.shape[1], BLOCK_POINTS * k, np.float32(0)
    buffers = np.empty((2, block_size), np.float32)
    for start in range(0, edge_count, block_size):
        size = min(block_size, edge_count - start)
        hidden, grad_hidden = buffers[0, :size], buffers[1, :size]
        for channel in range(len(lift)):
            _compute_hidden_channel(geometry, lift[channel], start, hidden)
            grad_hidden[:] = 0
            for point in range(size // k if grad_sums.size else 0):
                grad_hidden[point * k : point * k + k] = grad_sums[channel, start // k + point]
            for row in range(len(weight)):
                factor, source, total = weight[row, channel], grad_output[row, start : start + size], zero
                for edge in range(size):
                    total += source[edge] * max(hidden[edge], zero)
                    grad_hidden[edge] += factor * source[edge]
                grad_weight[row, channel] += total
            for edge in range(size):
                grad_hidden[edge] = grad_hidden[edge] if hidden[edge] > 0 else zero
            for column in range(lift.shape[1]):
                values, total = geometry[column, start : start + size], zero
                for edge in range(size):
                    total += grad_hidden[edge] * values[edge]
                grad_lift[channel, column] += total
