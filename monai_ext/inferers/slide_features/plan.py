"""Decide the classes, the encoder and the scale of a slide classifier."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from monai_ext.data import InputError, map_cases
from monai_ext.data.readers.slide_features import PROVENANCE_KEYS, describe_mismatch, is_feature_file, read_provenance
from monai_ext.inferers.slide_features.source import create_shared_embedder
from monai_ext.networks.encoders.spec import DEFAULT_ENCODER, EncoderSource

__all__ = ["plan_slide_training"]

PLACEHOLDER_FEATURE_COUNT = 384  # of a bundle that has not been trained


def plan_slide_training(
    cases: Sequence[dict],
    encoder: EncoderSource | None = None,
    patch_size: int | None = None,
    model_mpp: float | None = None,
    min_tissue: float = 0.1,
    initial_plan: Mapping[str, Any] | None = None,
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Return the sorted ``classes`` of `cases`, and the provenance of their ``features``; see `SlideFeatures`.

    The provenance is that of `initial_plan`, or of `encoder`, or of most feature files, or of the default encoder.

    Args:
        cases: the result of `read_diagnosis_cases`.
        encoder: see `resolve_encoder`.
        patch_size: see `SlideEmbedder`.
        model_mpp: see `SlideEmbedder`.
        min_tissue: see `SlideEmbedder`.
        initial_plan: the plan of the run that provides the initial weights.
        device: the device for the encoder.
    """
    if not cases:
        placeholder = dict.fromkeys(PROVENANCE_KEYS) | {"feature_count": PLACEHOLDER_FEATURE_COUNT}
        return {"classes": ["normal", "tumor"], "features": placeholder}
    cases = [case for case in cases if case.get("split") != "test"]
    classes = sorted(
        {case["label"] for case in cases}, key=lambda name: (len(name) * name.isdecimal(), name.casefold())
    )
    if len(classes) < 2:
        raise InputError(f"training needs at least two classes, but the slides that are not marked test have {classes}")
    if len(classes) == len(cases) > 2:
        raise InputError(f"every slide has a different label, such as {classes[0]!r}; check label_column")
    feature_cases = [case for case in cases if is_feature_file(case["image"])]
    if encoder is not None or not (feature_cases or initial_plan):
        options = patch_size, model_mpp, min_tissue
        features = create_shared_embedder(encoder or DEFAULT_ENCODER, *options, device=device).provenance
    elif initial_plan:
        features = initial_plan["features"]
    else:
        records = map_cases(lambda case: read_provenance(case["image"]), feature_cases, "Checking")
        most_frequent = Counter(map(repr, records)).most_common(1)[0][0]
        features = next(record for record in records if repr(record) == most_frequent)
    requested = {key: value for key, value in {"patch_size": patch_size, "mpp": model_mpp}.items() if value}
    if mismatch := describe_mismatch(features, features | requested, trust_unstated=True):
        raise InputError(f"patch_size and model_mpp cannot change existing features ({mismatch})")
    if initial_plan and (mismatch := describe_mismatch(features, initial_plan["features"])):
        raise InputError(f"init: was trained on other features ({mismatch}); omit encoder to use the same")
    return {"classes": classes, "features": features}
