"""The Muon optimizer for convolutional networks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from monai_ext.engines.cuda_graph import CudaGraphFunction, run_as_branches
from monai_ext.engines.mixed_precision import has_bfloat16

__all__ = ["ConvMuon"]

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
MIN_CHANNELS = 8


class ConvMuon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for the inner convolutions, and AdamW for the first and last layers and the norms.

    Muon makes each layer's momentum nearly orthogonal, so that its weak directions learn as fast as its strong ones.
    Its steps are scaled to AdamW's size, so one learning rate serves both. `torch.optim.Muon` takes matrices only.
    A step clears the convolutions' gradients.

    Args:
        params: all parameters of the network.
        lr: the learning rate.
        weight_decay: the decoupled weight decay, as in AdamW.
        momentum: the coefficient of Muon's Nesterov momentum.

    Attributes:
        cuda_graph: replay the step's many small kernels from a CUDA graph. `CudaGraphTrainer` sets it.
    """

    cuda_graph = False

    def __init__(
        self, params: Iterable[torch.Tensor], lr: float = 0.004, weight_decay: float = 0.05, momentum: float = 0.9
    ) -> None:
        muon_parameters: list[torch.Tensor] = []
        adamw_parameters: list[torch.Tensor] = []
        for weight in params:
            is_inner_layer = weight.ndim > 1 and min(weight.shape[:2]) >= MIN_CHANNELS
            (muon_parameters if is_inner_layer else adamw_parameters).append(weight)
        groups: Any = [{"params": muon_parameters, "momentum": momentum}, {"params": adamw_parameters}]
        super().__init__(groups, lr, weight_decay=weight_decay, fused=True)
        self._graph = CudaGraphFunction(self._update_weights)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._graph = CudaGraphFunction(self._update_weights)  # a loaded state has new momentum tensors

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if weights := self._get_active_weights():
            group, gradients = self.param_groups[0], [weight.grad for weight in weights]
            learning_rate = torch.full((), float(group["lr"]), device=weights[0].device)
            if self.cuda_graph:
                key = group["momentum"], group["weight_decay"], [weight.data_ptr() for weight in weights]
                self._graph(learning_rate, *gradients, key=key)
            else:
                self._update_weights(learning_rate, *gradients)
            for weight in weights:
                weight.grad = None
        super().step()
        return loss

    def _get_active_weights(self) -> list[Any]:
        return [weight for weight in self.param_groups[0]["params"] if weight.grad is not None]

    def _update_weights(self, learning_rate: torch.Tensor, *gradients: torch.Tensor) -> None:
        group = self.param_groups[0]
        decay = 1 - learning_rate * group["weight_decay"]

        def update_weight(weight: torch.Tensor, gradient: torch.Tensor) -> None:
            state = self.state[weight]
            if not state:  # AdamW expects a step count in every state that it loads
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            state["momentum"].lerp_(gradient, 1 - group["momentum"])
            direction = gradient.lerp(state["momentum"], group["momentum"]).movedim(1, -1)
            update = _orthogonalize_matrix(direction.flatten(1))
            scale = 0.2 * max(update.shape) ** 0.5
            weight.mul_(decay.to(weight.device))
            weight.addcmul_(
                update.reshape(direction.shape).movedim(-1, 1), learning_rate.to(weight.device), value=-scale
            )

        run_as_branches(
            [partial(update_weight, *pair) for pair in zip(self._get_active_weights(), gradients, strict=True)]
        )


def _orthogonalize_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Return `matrix` with its singular values moved close to 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    result = (matrix / (matrix.norm() + 1e-12)).to(torch.bfloat16 if has_bfloat16(matrix.device) else matrix.dtype)
    for _ in range(4):
        gram = result @ result.T
        result = result.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result
