"""Resolve an encoder's name into a specification from which it is built without a download."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from monai_ext.data import InputError, reading
from monai_ext.data.readers.slides.scaled import check_mpp
from monai_ext.networks.encoders.catalog import IMAGENET_MEAN, IMAGENET_STD, KNOWN_ENCODERS
from monai_ext.networks.encoders.checkpoints import find_model_file
from monai_ext.utils.files import StrPath

__all__ = ["EncoderSpec", "resolve_encoder"]

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "resnet50.a1_in1k"
POOLINGS = ("model", "cls", "mean", "cls_mean")
MAX_INPUT_SIZE = 2048
_UNUSED_CONFIG_KEYS = ("_name_or_path", "id2label", "label2id", "transformers_version", "torch_dtype", "dtype")


@dataclass(frozen=True)
class EncoderSpec:
    """Everything that defines an encoder except its weights. `resolve_encoder` creates it.

    Attributes:
        name: a timm name, a Hub id, or the file name of a local checkpoint.
        library: ``timm`` or ``transformers``.
        architecture: timm's model name, or the ``model_type`` of transformers.
        arguments: keyword arguments of ``timm.create_model``, or entries of the transformers config. A timm argument
            that ends in ``_layer`` may name a class of ``timm.layers`` or ``torch.nn``.
        input_size: the side in pixels to which a patch is resized.
        mean: the RGB mean, for values from 0 to 1.
        std: the RGB standard deviation, for values from 0 to 1.
        mpp: the µm per pixel of the input, or None for an encoder that was not trained on slides.
        pooling: ``model`` for the model's own pooled output, ``cls`` for the class token, ``mean`` for the mean of the
            patch tokens or the feature map, or ``cls_mean`` for both, concatenated.
        pretrained: if False, the weights are random with a fixed seed, which serves demos and tests.
        is_local: the weights come from a local file, so `name` cannot be downloaded.
        weights: a local checkpoint file or directory. `to_dict` omits it.
    """

    name: str
    library: str
    architecture: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    input_size: int = 224
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    mpp: float | None = None
    pooling: str = "model"
    pretrained: bool = True
    is_local: bool = False
    weights: StrPath | None = None

    def __post_init__(self) -> None:
        check_mpp(self.mpp)
        requirements = {
            "library": (self.library in ("timm", "transformers"), "timm or transformers"),
            "pooling": (self.pooling in POOLINGS, f"one of {', '.join(POOLINGS)}"),
            "input_size": (self.input_size in range(8, MAX_INPUT_SIZE + 1), f"from 8 to {MAX_INPUT_SIZE} pixels"),
            "mean": (_is_unit_triple(self.mean), "three numbers from 0 to 1"),
            "std": (_is_unit_triple(self.std) and min(self.std) > 0, "three numbers above 0 and up to 1"),
            # A run stores the arguments in its config, where MONAI would call a "_target_".
            "arguments": ("_target_" not in repr(self.arguments), "plain values"),
        }
        for option, (is_valid, expected) in requirements.items():
            if not is_valid:
                raise InputError(f"encoder {self.name}: {option} must be {expected}, got {getattr(self, option)!r}")

    def to_dict(self) -> dict[str, Any]:
        """Return JSON content without local paths, which `resolve_encoder` converts back without a download."""
        return json.loads(json.dumps({key: value for key, value in asdict(self).items() if key != "weights"}))


EncoderSource = StrPath | Mapping[str, Any] | EncoderSpec


def resolve_encoder(encoder: EncoderSource) -> EncoderSpec:
    """Return the specification of `encoder`. At most its JSON configs are downloaded.

    Args:
        encoder: a timm name, a Hub id, a local directory in either Hub format, or a mapping with such a ``name`` and
            any attributes of `EncoderSpec` that replace the model's own.

    Example:
        >>> spec = resolve_encoder({"name": "resnet50.a1_in1k", "input_size": 96})
        >>> spec.library, spec.input_size, spec.mean
        ('timm', 96, (0.485, 0.456, 0.406))
    """
    if isinstance(encoder, EncoderSpec):
        return encoder
    items = encoder.items() if isinstance(encoder, Mapping) else [("name", encoder)]
    options: dict[str, Any] = {key: value for key, value in items if value is not None}
    valid_options = [option.name for option in fields(EncoderSpec)]
    if unknown := options.keys() - set(valid_options):
        raise InputError(f"encoder has no option {min(unknown)!r}; the options are {', '.join(valid_options)}")
    if "name" not in options or not isinstance(options.get("arguments", {}), Mapping):
        raise InputError(f"encoder must have a 'name', and any 'arguments' must be a mapping; got {encoder!r}")
    name = str(options.pop("name")).removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
    defaults: dict[str, Any] = {"name": name} | KNOWN_ENCODERS.get(name.lower(), {})
    if "library" not in defaults | options:
        defaults = _read_defaults(name) | {key: value for key, value in defaults.items() if key != "name"}
    elif "architecture" not in defaults | options:
        raise InputError(f"encoder {name}: library is detected from the name, so omit it or add architecture")
    content: dict[str, Any] = defaults | options
    content["arguments"] = {**defaults.get("arguments", {}), **options.get("arguments", {})}
    if "weights" in content:
        content["is_local"] = True
    return EncoderSpec(**content)


def _read_defaults(name: str) -> dict[str, Any]:
    import timm

    path = Path(name).expanduser()
    if "/" not in name and timm.is_model(name) and not (path / "config.json").is_file():
        with reading(f"encoder {name}", "a timm name"):
            config = timm.models.get_pretrained_cfg(name)
        preprocessing = config.to_dict() if config else {}
        return {"name": name, **_parse_timm_config({"architecture": name, "pretrained_cfg": preprocessing})}
    if path.exists():
        directory = path if path.is_dir() else path.parent
        if not (directory / "config.json").is_file():
            raise InputError(
                f"{path}: has no config.json, so the architecture is unknown. Name it, as in "
                '{"name": "resnet50", "weights": "FILE"}'
            )
        return {
            "name": path.resolve().name if path.is_dir() else path.stem,
            "weights": path,
            **_read_model_config(directory),
        }
    if name.count("/") != 1 or name.startswith(("/", ".", "~")):
        raise InputError(f"encoder {name}: is neither a timm name, nor a Hub id (OWNER/MODEL), nor an existing path")
    return {"name": name, **_read_model_config(name)}


def _read_model_config(source: Path | str) -> dict[str, Any]:
    config = _read_json(source, "config.json")
    if "architecture" in config:
        with reading(source, "a timm model"):
            return _parse_timm_config(config)
    if "model_type" not in config:
        raise InputError(f"encoder {source}: has no config.json in the format of timm or transformers")
    if "auto_map" in config:
        raise InputError(f"encoder {source}: needs Python code from its repository, which is never run")
    arguments = {key: value for key, value in config.items() if key not in (*_UNUSED_CONFIG_KEYS, "model_type")}
    defaults = {"library": "transformers", "architecture": config["model_type"], "arguments": arguments}
    processor = _read_json(source, "preprocessor_config.json")
    if not processor:
        logger.info("encoder %s has no preprocessor_config.json: mean and std default to ImageNet's.", source)
    size = processor.get("crop_size") if processor.get("do_center_crop") else processor.get("size")
    size = size or config.get("vision_config", config).get("image_size", 224)
    defaults["input_size"] = size.get("height", size.get("shortest_edge")) if isinstance(size, dict) else size
    if not processor.get("do_normalize", True):
        return defaults | {"mean": (0, 0, 0), "std": (1, 1, 1)}
    return defaults | {key: processor[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in processor}


def _parse_timm_config(config: Mapping[str, Any]) -> dict[str, Any]:
    preprocessing = config.get("pretrained_cfg", config)  # configs before timm 0.9 are flat
    arguments = dict(config.get("model_args") or {})
    size = arguments.pop("img_size", None) or preprocessing.get("input_size", 224)
    return {
        "library": "timm",
        "architecture": config["architecture"],
        "arguments": arguments,
        "input_size": size if isinstance(size, int) else size[-1],
        **{key: preprocessing[key] for key in ("mean", "std") if key in preprocessing},
    }


def _read_json(source: Path | str, file_name: str) -> dict[str, Any]:
    if (path := find_model_file(source, [file_name])) is None:
        return {}
    with reading(path, "JSON"):
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))


def _is_unit_triple(values: Any) -> bool:
    is_triple = isinstance(values, list | tuple) and len(values) == 3
    return is_triple and all(isinstance(value, int | float) and 0 <= value <= 1 for value in values)
