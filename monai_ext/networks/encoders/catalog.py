"""The options of pathology encoders whose ``config.json`` is gated, or is not sufficient to build them."""

from typing import Any

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_COMMON = {"input_size": 224, "mpp": 0.5, "mean": IMAGENET_MEAN, "std": IMAGENET_STD, "library": "timm"}
_SWIGLU = {"init_values": 1e-5, "mlp_layer": "SwiGLUPacked", "act_layer": "SiLU"}
_VIRCHOW = _COMMON | {"architecture": "vit_huge_patch14_224", "pooling": "cls_mean"}
_H_OPTIMUS = _COMMON | {
    "architecture": "vit_giant_patch14_reg4_dinov2",
    "arguments": {"init_values": 1e-5},
    "mean": (0.707223, 0.578729, 0.703617),
    "std": (0.211883, 0.230117, 0.177517),
}
_UNI2_SIZES = {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 5.33334, "reg_tokens": 8}

# By Hub id in lowercase.
KNOWN_ENCODERS: dict[str, dict[str, Any]] = {
    "mahmoodlab/uni": _COMMON | {"architecture": "vit_large_patch16_224", "arguments": {"init_values": 1e-5}},
    "mahmoodlab/uni2-h": _COMMON
    | {"architecture": "vit_giant_patch14_224", "arguments": _SWIGLU | _UNI2_SIZES | {"no_embed_class": True}},
    "paige-ai/virchow": _VIRCHOW | {"arguments": _SWIGLU | {"mlp_ratio": 5.3375}},
    "paige-ai/virchow2": _VIRCHOW | {"arguments": _SWIGLU | {"mlp_ratio": 5.3375, "reg_tokens": 4}},
    "bioptimus/h-optimus-0": _H_OPTIMUS,
    "bioptimus/h-optimus-1": _H_OPTIMUS,
    "owkin/phikon": {"mpp": 0.5, "pooling": "cls"},
    "owkin/phikon-v2": {"mpp": 0.5, "pooling": "cls"},
}
