"""Mean-field inference in the fully connected CRF."""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral

import numpy as np
import torch

from monai_ext.ops.crf.filters import FILTERINGS, create_filters
from monai_ext.ops.crf.graph import Filter, convert_to_plain_tensor, create_term, find_nodes
from monai_ext.ops.crf.kernel import GaussianKernel

__all__ = ["dense_crf", "dense_crf_trace"]

SOLVERS = ("standard", "proximal")
CONVERGENCE_TOLERANCE = 1e-5  # a node sends a message only after its belief has changed by more than this


def dense_crf[Array: (np.ndarray, torch.Tensor)](
    probabilities: Array,
    kernels: Sequence[GaussianKernel],
    iterations: int = 30,
    *,
    mask: np.ndarray | torch.Tensor | None = None,
    solver: str = "standard",
    filtering: str = "auto",
) -> Array:
    """Refine probabilities P with a fully connected CRF (Krähenbühl and Koltun 2011).

    A step is ``Q = softmax(log P + sum_m w_m D_m^-1/2 K_m D_m^-1/2 Q)``, where D holds the row sums of the kernel K.
    That is pydensecrf's model with Potts compatibility and symmetric normalization, so its weights carry over.
    Gradients reach the probabilities, and the kernels' weights and features.

    Args:
        probabilities: (classes, *spatial) with 1 to 3 spatial axes, summing to 1 in each cell. A 0 stays 0.
        kernels: the terms of the pairwise potential.
        iterations: the number of mean-field steps.
        mask: (*spatial). Cells outside it are excluded from the graph and returned unchanged.
        solver: "standard", or "proximal" for steps on the logits with Adam's momentum and scaling.
        filtering: "exact", "lattice", or "auto" for exact narrow kernels and the lattice for wide ones.

    Returns:
        Probabilities with the shape, container type, floating dtype and device of `probabilities`.

    Example:
        >>> tumor = np.array([0.9, 0.9, 0.4, 0.9, 0.9])
        >>> dense_crf(np.stack([1 - tumor, tumor]), [GaussianKernel(3, sigma=1)]).argmax(0)
        array([1, 1, 1, 1, 1])
    """
    return _run_mean_field(probabilities, kernels, iterations, mask, solver, filtering, trace=None)


def dense_crf_trace[Array: (np.ndarray, torch.Tensor)](
    probabilities: Array,
    kernels: Sequence[GaussianKernel],
    iterations: int = 30,
    *,
    mask: np.ndarray | torch.Tensor | None = None,
    solver: str = "standard",
    filtering: str = "auto",
) -> tuple[Array, list[float]]:
    """Run `dense_crf`, and also return the KL divergence of Q from the CRF (minus log Z) at step 0 and each step.

    The divergence is ``sum_i Q_i . log(Q_i / P_i) + sum_ij W_ij (1 - Q_i . Q_j) / 2``, W being the weighted sum of
    the normalized kernels.
    """
    trace: list[float] = []
    result = _run_mean_field(probabilities, kernels, iterations, mask, solver, filtering, trace)
    trace = trace or [0.0]
    return result, trace + trace[-1:] * (iterations + 1 - len(trace))


def check_schedule(iterations: int, solver: str) -> None:
    """Raise `ValueError` if `iterations` or `solver` is invalid for `dense_crf`."""
    if not isinstance(iterations, Integral) or iterations < 0:
        raise ValueError(f"iterations must be a non-negative integer, got {iterations!r}")
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {', '.join(SOLVERS)}, got {solver!r}")


def _run_mean_field[Array: (np.ndarray, torch.Tensor)](
    probabilities: Array,
    kernels: Sequence[GaussianKernel],
    iterations: int,
    mask: np.ndarray | torch.Tensor | None,
    solver: str,
    filtering: str,
    trace: list[float] | None,
) -> Array:
    check_schedule(iterations, solver)
    if filtering not in FILTERINGS:
        raise ValueError(f"filtering must be one of {', '.join(FILTERINGS)}, got {filtering!r}")
    if not isinstance(kernels, Sequence) or not all(isinstance(kernel, GaussianKernel) for kernel in kernels):
        raise ValueError(f"kernels must be a list of GaussianKernel, got {kernels!r:.80}")
    input_tensor = convert_to_plain_tensor(probabilities)
    input_tensor = input_tensor if input_tensor.is_floating_point() else input_tensor.float()
    inputs = [input_tensor, *(value for kernel in kernels for value in (kernel.weight, kernel.features))]
    needs_gradient = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
    compiled = input_tensor.device.type == "cpu" and not needs_gradient
    with torch.set_grad_enabled(needs_gradient), torch.autocast(input_tensor.device.type, enabled=False):
        grid = input_tensor if input_tensor.dtype == torch.float64 and not compiled else input_tensor.float()
        nodes = find_nodes(grid, kernels, mask)
        terms = [create_term(kernel, nodes, grid) for kernel in kernels]
        terms = [term for term in terms if term.weight.requires_grad or term.weight > 0]
        if terms and len(nodes.cells):
            prior, filters = nodes.gather_values(grid).clamp_min(0), create_filters(nodes, terms, filtering, compiled)
            for beliefs in _iterate_beliefs(prior, filters, iterations, solver, skip_converged=compiled):
                if trace is not None:
                    trace.append(_compute_divergence(beliefs, prior, filters))
            result = nodes.scatter_values(beliefs.to(input_tensor.dtype), background=input_tensor)
        else:
            result = input_tensor.clone()
    return result if isinstance(probabilities, torch.Tensor) else result.detach().numpy()


def _iterate_beliefs(
    prior: torch.Tensor, filters: Sequence[Filter], iterations: int, solver: str, skip_converged: bool
) -> Iterator[torch.Tensor]:
    """Yield the (classes, nodes) beliefs initially and after each step, stopping early on convergence."""
    log_prior = prior.clamp_min(torch.finfo(prior.dtype).tiny).log().masked_fill(prior == 0, -math.inf)
    beliefs = prior / prior.sum(0)
    yield beliefs
    # Softmax is shift-invariant, so only the differences from class 0 are filtered. Filters are linear and skip
    # zeros, so only the change since the previous step is sent.
    sent, field = torch.zeros_like(prior[1:]), torch.zeros_like(prior)
    adam = _Adam(torch.zeros_like(prior)) if solver == "proximal" else None
    for _ in range(iterations):
        change = (beliefs[1:] - beliefs[0]).sub_(sent)
        if skip_converged:
            torch.hardshrink(change, CONVERGENCE_TOLERANCE, out=change)
        if not skip_converged or any(change.aminmax()):
            sent += change
            for apply_filter in filters:
                field[1:].add_(apply_filter(change))
        elif adam is None:
            return
        beliefs = (log_prior + (adam.update_field(field) if adam else field)).softmax(0)
        yield beliefs


class _Adam:
    """Proximal mean field: Adam on the logits, whose natural gradient is their distance from the standard update.

    Small gradients are not scaled up, so it converges to a fixed point of the standard update.
    """

    LEARNING_RATE, DAMPING, MOMENTUM, SCALE_MOMENTUM = 1.5, 0.1, 0.3, 0.5

    def __init__(self, start: torch.Tensor) -> None:
        self.field = self.mean = self.square = start
        self.step_count = 0

    def update_field(self, target: torch.Tensor) -> torch.Tensor:
        gradient, self.step_count = self.field - target, self.step_count + 1
        self.mean = gradient.lerp(self.mean, self.MOMENTUM)
        self.square = gradient.square().lerp(self.square, self.SCALE_MOMENTUM)
        mean = self.mean / (1 - self.MOMENTUM**self.step_count)
        root_mean_square = (self.square / (1 - self.SCALE_MOMENTUM**self.step_count) + 1e-12).sqrt()
        self.field = self.field - self.LEARNING_RATE * mean / (1 + self.DAMPING * root_mean_square)
        return self.field


@torch.no_grad()
def _compute_divergence(beliefs: torch.Tensor, prior: torch.Tensor, filters: Sequence[Filter]) -> float:
    messages = torch.stack([apply_filter(beliefs) for apply_filter in filters]).sum(0)
    terms = beliefs.xlogy(beliefs) - beliefs.xlogy(prior) + 0.5 * (1 - beliefs) * messages
    return float(terms.cpu().double().sum())
