"""Build timm and transformers models behind one interface."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_ext.data import InputError, reading
from monai_ext.networks.encoders.checkpoints import WEIGHT_FILES, describe_download_error, read_checkpoint
from monai_ext.networks.encoders.spec import EncoderSpec

HEAD_PREFIXES = ("head", "fc.", "classifier", "dino_head", "ibot_head", "mask_token")


class Backbone(nn.Module, ABC):
    """Maps normalized (B, 3, H, W) images to (B, features) with the pooling of `spec`."""

    model: Any

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec

    @abstractmethod
    def load_pretrained(self) -> None:
        """Load the weights that `spec` names. A missing or unexpected tensor raises `InputError`."""

    def get_source(self) -> Path | str:
        """Return the local path of the weights, or else the name under which they are downloaded."""
        if self.spec.weights is not None:
            return Path(self.spec.weights).expanduser()
        if self.spec.is_local:
            raise InputError(f"encoder {self.spec.name}: is a local checkpoint, so the path of its weights is required")
        return self.spec.name

    def _pool_tokens(self, tokens: torch.Tensor, prefix_count: int) -> torch.Tensor:
        """Pool (B, N, features) `tokens`, of which the first `prefix_count` are the class and register tokens."""
        if self.spec.pooling == "mean":
            return tokens[:, prefix_count:].mean(1)
        if prefix_count == 0:
            raise InputError(f"encoder {self.spec.name}: has no class token, so pooling must be model or mean")
        if self.spec.pooling == "cls_mean":
            return torch.cat([tokens[:, 0], tokens[:, prefix_count:].mean(1)], 1)
        return tokens[:, 0]

    def _check_keys(self, **keys_by_problem: Collection[str]) -> None:
        for problem, keys in keys_by_problem.items():
            if keys:
                raise InputError(
                    f"{self.get_source()}: does not match the architecture {self.spec.architecture}: {len(keys)} "
                    f"tensors are {problem}, such as {min(keys)}; check the encoder's name and arguments"
                )


class TimmBackbone(Backbone):
    """A timm model without its classifier."""

    arguments: dict[str, Any]

    def __init__(self, spec: EncoderSpec) -> None:
        import timm

        super().__init__(spec)
        if "/" in spec.architecture or not timm.is_model(spec.architecture):
            raise InputError(f"encoder {spec.name}: timm has no architecture {spec.architecture!r}")
        self.arguments = {key: _resolve_layer(key, value) for key, value in spec.arguments.items()} | {"num_classes": 0}
        if getattr(timm.models.get_pretrained_cfg(spec.architecture), "fixed_input_size", False):
            self.arguments.setdefault("img_size", spec.input_size)
        self.model = timm.create_model(spec.architecture, pretrained=False, checkpoint_path=None, **self.arguments)

    def load_pretrained(self) -> None:
        import timm

        source, expected = self.get_source(), self.model.state_dict()
        if source == self.spec.architecture:
            try:
                tensors = timm.create_model(self.spec.architecture, pretrained=True, **self.arguments).state_dict()
            except Exception as error:
                raise describe_download_error(self.spec.name, error) from error
        else:  # timm's loader ignores missing tensors once the classifier is removed
            tensors = read_checkpoint(source, expected)
            # It converts the key names of the original implementation, and resamples position embeddings.
            if convert := getattr(sys.modules[type(self.model).__module__], "checkpoint_filter_fn", None):
                with reading(source, f"weights of {self.spec.architecture}"):
                    tensors = convert(tensors, self.model)
        unexpected = [key for key in tensors if key not in expected and not key.startswith(HEAD_PREFIXES)]
        self._check_keys(
            missing=[key for key in expected if key not in tensors and not key.endswith("num_batches_tracked")],
            unexpected=[] if self.arguments.get("features_only") else unexpected,
            misshapen=[key for key in expected if key in tensors and tensors[key].shape != expected[key].shape],
        )
        self.model.load_state_dict(tensors, strict=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.arguments.get("features_only"):
            features = self.model(images)[-1]
        else:
            features = self.model.forward_features(images)
            if self.spec.pooling == "model" and (pooled := self.model.forward_head(features)).ndim == 2:
                return pooled
        if features.ndim == 3:
            return self._pool_tokens(features, getattr(self.model, "num_prefix_tokens", 0))
        is_channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        tokens = features.flatten(1, 2) if is_channels_last else features.flatten(2).transpose(1, 2)
        return tokens.mean(1) if self.spec.pooling == "model" else self._pool_tokens(tokens, 0)


class TransformersBackbone(Backbone):
    """A transformers base model, or the vision tower of a model such as CLIP."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        try:
            import transformers
        except ModuleNotFoundError as error:
            raise InputError(
                f"encoder {spec.name}: needs the package transformers; run: pip install 'monai_ext[transformers]'"
            ) from error
        # A masked autoencoder would otherwise hide random patches.
        arguments = {**spec.arguments, **({"mask_ratio": 0.0} if "mask_ratio" in spec.arguments else {})}
        self.config = transformers.AutoConfig.for_model(spec.architecture, **arguments)
        self.model = _select_vision_model(transformers.AutoModel.from_config(self.config, trust_remote_code=False))
        parameters = inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in parameters else {}
        token_names = ("cls_token", "class_embedding", "distillation_token")
        self.prefix_count = sum(name.endswith(token_names) for name, _ in self.model.named_parameters())
        self.prefix_count += getattr(self.config, "num_register_tokens", 0)

    def load_pretrained(self) -> None:
        import transformers

        source = self.get_source()
        options = {"config": self.config, "dtype": torch.float32, "output_loading_info": True, "weights_only": True}
        try:
            if isinstance(source, Path) and not source.is_dir() and source.name not in WEIGHT_FILES:
                model_class = transformers.MODEL_MAPPING[type(self.config)]
                loaded = model_class.from_pretrained(None, state_dict=read_checkpoint(source, ()), **options)
            else:
                location = source.parent if isinstance(source, Path) and not source.is_dir() else source
                name, _, revision = (str(location), "", "") if isinstance(source, Path) else source.partition("@")
                options |= {"revision": revision or "main", "trust_remote_code": False}
                loaded = transformers.AutoModel.from_pretrained(name, **options)
        except Exception as error:
            if isinstance(source, str):
                raise describe_download_error(source, error) from error
            with reading(source, f"weights of {self.spec.architecture}"):
                raise
        model, report = loaded
        expected = self.model.state_dict()
        self._check_keys(missing=[key for key in report["missing_keys"] if _is_required(key, expected)])
        self.model.load_state_dict(_select_vision_model(model).state_dict())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.model(pixel_values=images, **self.options)
        if self.spec.pooling == "model" and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        features = output.last_hidden_state
        tokens = features if features.ndim == 3 else features.flatten(2).transpose(1, 2)
        if self.spec.pooling == "model" and self.prefix_count == 0:
            return tokens.mean(1)
        return self._pool_tokens(tokens, self.prefix_count)


def _select_vision_model(model: Any) -> nn.Module:
    model = getattr(model, "vision_model", model)
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None  # most checkpoints of a ViT lack this layer, so it would be random
    for name, parameter in model.named_parameters():
        if name.endswith("mask_token"):
            parameter.requires_grad_(False).zero_()  # only pretraining uses it
    return model


def _is_required(key: str, expected_keys: Collection[str]) -> bool:
    return key.removeprefix("vision_model.") in expected_keys and not key.endswith(("mask_token", "batches_tracked"))


def _resolve_layer(key: str, value: Any) -> Any:
    """Return the module class that the argument `key` names, since JSON cannot hold one, or else `value`."""
    from timm import layers

    if not (key.endswith("_layer") and isinstance(value, str)):
        return value
    name = value.rpartition(".")[2]
    layer = getattr(nn, name, None) or getattr(layers, name, None)
    layer_class = getattr(layer, "func", layer)  # SwiGLUPacked is a functools.partial
    return layer if isinstance(layer_class, type) and issubclass(layer_class, nn.Module) else value
