"""Run a network's forward pass in bfloat16."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from monai.inferers import Inferer

from monai_ext.engines.nested_outputs import map_tensors
from monai_ext.inferers.segmentation.cpu_convolutions import CpuConvolutions

__all__ = ["MixedPrecisionInferer"]


class MixedPrecisionInferer(Inferer):
    """Run the network in bfloat16 if the hardware supports it, and return float32 outputs for the loss.

    Weights stay float32, and bfloat16 has the range of float32, so no gradient scaling is needed. MONAI's ``amp``
    covers only CUDA. 3D inputs run within `CpuConvolutions`, without which a V-Net's deepest levels can become NaN.

    Args:
        enabled: if False, compute in float32.
    """

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> Any:
        autocast = torch.autocast(inputs.device.type, torch.bfloat16, self.enabled and has_bfloat16(inputs.device))
        with autocast, CpuConvolutions() if inputs.ndim == 5 else nullcontext():
            outputs = network(inputs, *args, **kwargs)
        return map_tensors(lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor, outputs)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
