"""A trainer whose GPU does not wait for Python to launch its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from monai.engines import IterationEvents, SupervisedTrainer
from monai.utils import CommonKeys, convert_to_tensor

from monai_ext.engines.conv_muon import ConvMuon
from monai_ext.engines.cuda_graph import CudaGraphFunction
from monai_ext.engines.nested_outputs import map_tensors

__all__ = ["CudaGraphTrainer"]

CAPTURABLE_PACKAGES = {"torch", "torchvision", "timm", "monai", "monai_ext"}
EVENTS_INSIDE_GRAPH = (IterationEvents.FORWARD_COMPLETED, IterationEvents.LOSS_COMPLETED)


class CudaGraphTrainer(SupervisedTrainer):
    """A `SupervisedTrainer` that replays the forward pass, the loss and the backward pass from one CUDA graph.

    A replay runs no Python, so this class behaves as its base class wherever Python could matter: with a layer, loss
    or inferer from outside PyTorch, timm, MONAI and this package, with a handler of ``FORWARD_COMPLETED`` or
    ``LOSS_COMPLETED``, with gradient accumulation, ``amp`` or ``compile``, in DistributedDataParallel, and on a CPU.
    ``state.output`` holds detached tensors, and gradients are always set to None between steps. The loss must be a
    `torch.nn.Module`, and a batch a pair of tensors. The step of a `ConvMuon` optimizer is replayed too.

    Args:
        args: as in `SupervisedTrainer`.
        cuda_graph: False never captures a graph. Use it with module hooks, or with handlers that change the network
            or the loss within an epoch.
        kwargs: as in `SupervisedTrainer`.
    """

    def __init__(self, *args: Any, cuda_graph: bool = True, **kwargs: Any) -> None:
        self.cuda_graph = cuda_graph
        super().__init__(*args, **kwargs)
        self.graph = CudaGraphFunction(self._compute_gradients)
        self._inspected_epoch: int | None = None
        self._parameters: list[torch.nn.Parameter] = []
        self._graph_key: tuple | None = None

    def add_event_handler(self, event_name: Any, handler: Callable, *args: Any, **kwargs: Any) -> Any:
        if event_name in EVENTS_INSIDE_GRAPH:
            self.cuda_graph = False
        return super().add_event_handler(event_name, handler, *args, **kwargs)

    def _iteration(self, engine: SupervisedTrainer, batchdata: dict[str, torch.Tensor]) -> dict:
        if not (self.cuda_graph and self.graph.is_capturable and self.state.device.type == "cuda"):
            return super()._iteration(engine, batchdata)
        if self._inspected_epoch != self.state.epoch or not self.network.training:
            self.network.train()
            self._inspected_epoch, self._parameters = self.state.epoch, list(self.network.parameters())
            self._graph_key = self._describe_step()
        if self._graph_key is None:
            return super()._iteration(engine, batchdata)
        batch = self.prepare_batch(batchdata, self.state.device, self.non_blocking, **self.to_kwargs)
        if len(batch) != 2 or not all(isinstance(item, torch.Tensor) for item in batch):
            self.cuda_graph = False
            return super()._iteration(engine, batchdata)
        tensors = [convert_to_tensor(item, track_meta=False) for item in batch]
        prediction, loss, gradients = self.graph(*tensors, key=self._graph_key)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        self.state.output = {
            CommonKeys.IMAGE: batch[0],
            CommonKeys.LABEL: batch[1],
            CommonKeys.PRED: map_tensors(torch.clone, prediction),  # the next replay overwrites the originals
            CommonKeys.LOSS: loss.clone(),
        }
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        if isinstance(self.optimizer, ConvMuon):
            self.optimizer.cuda_graph = True
        self.optimizer.step()
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _describe_step(self) -> tuple | None:
        """What a graph of the step depends on, or None if the step must run in Python."""
        modules = list(self.network.modules())
        losses = list(self.loss_function.modules()) if isinstance(self.loss_function, torch.nn.Module) else [None]
        components = [*modules, *losses, self.inferer]
        if (
            self.amp
            or self.compile
            or self.accumulation_steps > 1
            or isinstance(self.network, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
            or any(type(component).__module__.partition(".")[0] not in CAPTURABLE_PACKAGES for component in components)
        ):
            return None
        settings = [
            [(name, value) for name, value in vars(component).items() if isinstance(value, int | float | str)]
            for component in components
        ]
        tensors = [*self._parameters, *self.network.buffers()]
        return (*map(id, components), settings, [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors])

    def _compute_gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> tuple[Any, torch.Tensor, list]:
        self.optimizer.zero_grad()
        self.network.zero_grad()
        prediction = self.inferer(inputs, self.network)
        loss = self.loss_function(prediction, targets).mean()
        loss.backward()
        return map_tensors(torch.detach, prediction), loss.detach(), [parameter.grad for parameter in self._parameters]
