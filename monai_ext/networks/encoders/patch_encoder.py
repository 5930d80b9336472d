"""A pretrained encoder together with its preprocessing."""

import hashlib
import json
from contextlib import nullcontext

import torch
from monai.networks import eval_mode
from torch import nn
from torch.nn import functional

from monai_ext.data import InputError
from monai_ext.networks.encoders.backbones import Backbone, TimmBackbone, TransformersBackbone
from monai_ext.networks.encoders.spec import EncoderSource, resolve_encoder

__all__ = ["PatchEncoder", "load_encoder"]


class PatchEncoder(nn.Module):
    """Maps (B, 3, H, W) RGB patches with values from 0 to 255 to (B, features), after resizing and normalizing them.

    The constructor downloads no weights; `load_pretrained` does. From ``spec.to_dict()`` it downloads nothing at all.

    Args:
        encoder: see `resolve_encoder`.

    Attributes:
        spec: the resolved `EncoderSpec`.
        feature_count: the length of a patch's feature vector.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, encoder: EncoderSource) -> None:
        super().__init__()
        spec = self.spec = resolve_encoder(encoder)
        for name, values in {"mean": spec.mean, "std": spec.std}.items():
            self.register_buffer(name, 255.0 * torch.tensor(values).view(3, 1, 1), persistent=False)
        try:
            with nullcontext() if spec.pretrained else torch.random.fork_rng([]):
                if not spec.pretrained:
                    torch.default_generator.manual_seed(0)
                self.backbone: Backbone = (TimmBackbone if spec.library == "timm" else TransformersBackbone)(spec)
            with eval_mode(self):
                self.feature_count: int = self(torch.zeros(1, 3, spec.input_size, spec.input_size)).shape[1]
        except InputError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            raise InputError(
                f"encoder {spec.name}: cannot be built as an image encoder with input_size={spec.input_size} and its "
                f"arguments ({type(error).__name__}: {cause})"
            ) from error
        self.train()  # the modules of transformers have their own defaults

    def load_pretrained(self) -> None:
        """Load the weights from the local checkpoint, or from the Hugging Face Hub or its cache."""
        if self.spec.pretrained:
            self.backbone.load_pretrained()

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        pixels, size = patches.to(self.mean.dtype), [self.spec.input_size] * 2
        if list(pixels.shape[2:]) != size:
            pixels = functional.interpolate(pixels, size, mode="bicubic", antialias=True).clamp(0, 255)
        return self.backbone(((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

    def compute_fingerprint(self) -> str:
        """Return a digest of the weights and the preprocessing, which does not depend on their name or file format."""
        # Position embeddings may be resampled on loading, with rounding errors that depend on the processor.
        digests = sorted(
            hashlib.sha256(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data).hexdigest()
            for key, tensor in self.state_dict().items()
            if tensor.is_floating_point() and "pos_embed" not in key
        )
        spec = self.spec
        options = [spec.input_size, *map(float, spec.mean), *map(float, spec.std), spec.pooling, self.feature_count]
        return hashlib.sha256(json.dumps([digests, options]).encode()).hexdigest()[:16]


def load_encoder(encoder: EncoderSource) -> PatchEncoder:
    """Return the `PatchEncoder` of `encoder` with its pretrained weights, on the CPU and in evaluation mode."""
    network = PatchEncoder(encoder)
    network.load_pretrained()
    return network.eval()
