"""The inner loops of point convolutions: edge weights, and weighted sums of neighbor features.

CPU training uses Numba kernels, which allocate no (edges, channels) tensor. Inference uses torch, because compilation
would take longer than the kernels save.
"""

from typing import Any

import torch
from torch import Tensor

COMPILED_ROWS = 4


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return ``values[index]``, with a faster backward pass than advanced indexing."""
    return values.index_select(0, index.flatten()).view(*index.shape, values.shape[1])


def mix_neighbors(features: Tensor, index: Tensor, matrix: Tensor) -> Tensor:
    """Sum the `features` at `index` (N, K), weighted by each row of `matrix` (R, N, K), into (N, R, C)."""
    if features.is_cpu and len(matrix) == COMPILED_ROWS and matrix.requires_grad:
        return _FeatureMixFunction.apply(features, index, matrix)
    return matrix.transpose(0, 1).contiguous() @ gather_rows(features, index)


def compute_edge_weights(geometry: Tensor, lift: Tensor, weight: Tensor, with_sums: bool) -> tuple[Tensor, Tensor]:
    """Apply `lift` (H, G), a ReLU and `weight` (R, H) to the edge features `geometry` (G, N, K).

    Returns:
        The output (R, N, K), and the hidden activations summed over K: (H, N), or (0, N) if `with_sums` is False.
    """
    if geometry.is_cpu and torch.is_grad_enabled() and lift.requires_grad:
        return _EdgeWeightFunction.apply(geometry.contiguous(), lift, weight, with_sums)
    hidden, shape = (lift @ geometry.flatten(1)).relu_(), geometry.shape[1:]
    return (weight @ hidden).unflatten(1, shape), hidden[: len(lift) * with_sums].unflatten(1, shape).sum(2)


def _to_arrays(*tensors: Tensor) -> list:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class _EdgeWeightFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, geometry: Tensor, lift: Tensor, weight: Tensor, with_sums: bool) -> tuple[Tensor, Tensor]:
        from monai_ext.ops.points.mixing_loops import apply_edge_layers

        ctx.save_for_backward(geometry, lift, weight)
        _, point_count, k = geometry.shape
        output = geometry.new_zeros(len(weight), point_count, k)
        sums = geometry.new_empty(len(lift) * with_sums, point_count)
        apply_edge_layers(*_to_arrays(geometry.flatten(1), lift, weight, output.flatten(1), sums))
        return output, sums

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_sums: Tensor) -> tuple[None, Tensor, Tensor, None]:  # type: ignore[override]
        from monai_ext.ops.points.mixing_loops import backpropagate_edge_layers

        geometry, lift, weight = ctx.saved_tensors
        grad_lift, grad_weight = lift.new_zeros(lift.shape), weight.new_zeros(weight.shape)
        backpropagate_edge_layers(
            *_to_arrays(geometry.flatten(1), lift, weight, grad_output.flatten(1), grad_sums, grad_lift, grad_weight)
        )
        return None, grad_lift, grad_weight, None


class _FeatureMixFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, index: Tensor, matrix: Tensor) -> Tensor:
        from monai_ext.ops.points.mixing_loops import accumulate_features

        ctx.save_for_backward(features, index, matrix)
        output = features.new_zeros(len(index), COMPILED_ROWS, features.shape[1])
        accumulate_features(*_to_arrays(features, index, matrix, output))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, Tensor]:  # type: ignore[override]
        from monai_ext.ops.points.mixing_loops import backpropagate_features

        features, index, matrix = ctx.saved_tensors
        grad_features, grad_matrix = features.new_zeros(features.shape), matrix.new_empty(matrix.shape)  # contiguous
        backpropagate_features(*_to_arrays(features, index, matrix, grad_output, grad_features, grad_matrix))
        return grad_features, None, grad_matrix
