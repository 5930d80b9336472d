"""Replay a function's CUDA kernels from a graph, which costs one launch instead of thousands."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

logger = logging.getLogger(__name__)

WARMUP_CALL_COUNT = 3
MAX_CAPTURE_COUNT = 5
BRANCH_COUNT = 8


class CudaGraphFunction:
    """Call a function of CUDA tensors eagerly a few times, then capture it and replay the capture.

    Every call has the function's effect exactly once. A replay runs no Python and returns the same output tensors,
    which the next replay overwrites. A function that synchronizes with the host cannot be captured, and stays eager.
    So does one whose graphs keep being discarded, since a capture costs as much as many calls.

    Args:
        function: its kernels must depend only on the shapes of its arguments and on the call's `key`.
    """

    _graph: torch.cuda.CUDAGraph | None
    _inputs: list[torch.Tensor]
    _outputs: Any

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.is_capturable = True
        self._capture_count = 0
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._reset_graph(None)

    @property
    def is_captured(self) -> bool:
        """Whether calls are replayed from a graph."""
        return self._graph is not None

    def __call__(self, *tensors: torch.Tensor, key: object = None) -> Any:
        """Run the function. A new `key`, shape, stride or dtype discards the graph and restarts the warm-up."""
        signature = (key, [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors])
        if signature != self._signature:
            self._reset_graph(signature)
            self.is_capturable &= self._capture_count < MAX_CAPTURE_COUNT
        if not self.is_capturable:
            return self.function(*tensors)
        with torch.cuda.device(tensors[0].device):
            self._call_count += 1
            if self._graph is None:
                # One stream for warm-up and capture: autograd nodes that a network keeps remember their stream.
                stream = self._streams.setdefault(tensors[0].device, torch.cuda.Stream())
                if self._call_count <= WARMUP_CALL_COUNT:
                    with _use_stream(stream):
                        return self._run_warmup_call(tensors)
                self._graph = self._capture_graph(tensors, stream)
            for static_input, tensor in zip(self._inputs, tensors, strict=True):
                static_input.copy_(tensor)
            self._graph.replay()
        return self._outputs

    def _reset_graph(self, signature: object) -> None:
        self._signature, self._call_count = signature, 0
        self._graph, self._inputs, self._outputs = None, [], None

    def _run_warmup_call(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        if self._call_count < WARMUP_CALL_COUNT:  # lazy initialization may synchronize
            return self.function(*tensors)
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self.function(*tensors)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        for warning in caught:
            if "called a synchronizing CUDA operation" in str(warning.message):
                logger.debug("No CUDA graph: %s:%d synchronizes with the host", warning.filename, warning.lineno)
                self.is_capturable = False
        return outputs

    def _capture_graph(self, tensors: tuple[torch.Tensor, ...], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        self._capture_count += 1
        graph, self._inputs = torch.cuda.CUDAGraph(), [tensor.detach().clone() for tensor in tensors]
        gc.collect()  # collecting an unreachable graph during the capture would invalidate it
        # The default error mode would abort on the allocations of a DataLoader's pinning thread.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = self.function(*self._inputs)
        return graph


@contextmanager
def _use_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run kernels on `stream`, ordered after the current stream's previous kernels and before its next ones."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def run_as_branches(tasks: Sequence[Callable[[], None]]) -> None:
    """Run independent tasks. During a capture they become parallel branches, so that small kernels share the GPU."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        for task in tasks:
            task()
        return
    trunk, branches = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in range(BRANCH_COUNT)]
    for index, branch in enumerate(branches):
        branch.wait_stream(trunk)
        with torch.cuda.stream(branch):
            for task in tasks[index::BRANCH_COUNT]:
                task()
    for branch in branches:
        trunk.wait_stream(branch)
