import pytest
import torch

from monai_ext.ops.points.mixing import compute_edge_weights, mix_neighbors


@pytest.mark.parametrize("with_sums", [False, True])
def test_numba_kernels_match_torch_values_and_gradients(with_sums):
    geometry, index = torch.randn(11, 70, 6), torch.randint(50, (70, 6))
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((16, 11), (4, 16), (50, 19))]
    lift, weight, features = leaves
    matrix, sums = compute_edge_weights(geometry, lift, weight, with_sums)
    strided = [tensor.mT.contiguous().mT for tensor in (features, index, matrix)]
    compiled = torch.cat([mix_neighbors(*strided).flatten(), sums.flatten()])
    hidden = torch.einsum("hg,gnk->hnk", lift, geometry).relu()
    mixed = torch.einsum("rh,hnk,nkc->nrc", weight, hidden, features[index])
    reference = torch.cat([mixed.flatten(), hidden.sum(2).flatten()[: sums.numel()]])
    grad_output = torch.randn_like(reference) / 100
    results = [(values, *torch.autograd.grad(values, leaves, grad_output)) for values in (compiled, reference)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    with torch.no_grad():
        matrix, inferred_sums = compute_edge_weights(geometry, lift, weight, with_sums)
        inferred = mix_neighbors(features, index, matrix)
    torch.testing.assert_close((inferred, inferred_sums), (mixed, sums), atol=1e-3, rtol=1e-4)
