"""Work around two defects of small 3D convolutions in PyTorch's CPU backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class CpuConvolutions(TorchFunctionMode):
    """A context in which small 3D convolutions on a CPU have correct gradients and use the fast kernel.

    In bfloat16, oneDNN can return invalid gradients if a feature map is smaller than the kernel along an axis (observed
    in torch 2.14 on CPUs with native bfloat16), so such convolutions are trained in float32. In float32, PyTorch does
    not dispatch a batch of one small volume to oneDNN (still so in torch 2.15), and its fallback kernel is up to seven
    times slower.

    This is a function mode, not a `Conv3d` subclass, because it must also cover MONAI's and users' networks without
    modifying their modules. It is active only within the ``with`` block, so exported graphs are unaffected.
    """

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.conv3d and len(args) == 7 and args[0].is_cpu and torch.backends.mkldnn.is_available():
            features, weight, bias, stride, padding, dilation, groups = args
            if torch.is_autocast_enabled("cpu"):
                is_thin = any(features.shape[axis] < weight.shape[axis] for axis in (-3, -2, -1))
                if is_thin and torch.is_grad_enabled():
                    with torch.autocast("cpu", enabled=False):
                        return func(features.float(), *args[1:]).to(torch.get_autocast_dtype("cpu"))
            elif features.dtype == torch.float32 and all(isinstance(sizes, tuple) for sizes in args[3:6]):
                is_pointwise = weight.shape[2:].numel() == 1
                if is_pointwise and (stride, padding, groups) == ((1, 1, 1), (0, 0, 0), 1) and features.stride(1) == 1:
                    # The convolution's gradient is not channels-last, which slows down the layers before it.
                    return functional.linear(features.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
                if not (is_pointwise and features.is_contiguous()):  # which is faster as a matmul
                    return torch.mkldnn_convolution(features, weight, bias, padding, stride, dilation, groups)
        return func(*args, **(kwargs or {}))
