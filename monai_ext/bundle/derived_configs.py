"""Derive a run's inference and evaluation configs from the training config, the one definition of its model."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from monai_ext.bundle.config_tree import find_references
from monai_ext.data import InputError

Config = Mapping[str, Any]

PREPROCESSING_ID = "labelled_preprocessing"
MODEL_IDS = ("network_def", "inferer", PREPROCESSING_ID, "validate")
ROLE_IDS = ("cases", "output_dir", "needs_probabilities")  # each config defines these differently
SEGMENTATION_WRITER = "monai_ext.data.SegmentationWriter"


def derive_config(
    config: Config, train: Config, initial_train: Config, resolved_ids: Collection[str], private_ids: Collection[str]
) -> dict[str, Any]:
    """Return `config` with the network, the preprocessing and the settings of the training run.

    Args:
        config: the bundle's original inference or evaluation config.
        train: the training config as it ran, with the resolved ids as plain values.
        initial_train: the bundle's ``train.json``, before overlays and settings.
        resolved_ids: ids whose values training has determined.
        private_ids: ids that are never copied. An item of `config` that refers to one stays as it is.
    """
    excluded_ids = {*ROLE_IDS, *private_ids}
    # The ids of `config` that the model or its validation depends on, such as the settings of a loader.
    used_ids = config.keys() & _find_dependencies(train, MODEL_IDS, excluded_ids)
    roots = [key for key in used_ids if find_references(config[key]).isdisjoint(private_ids)]
    if _has_segmentation_writer(config):
        steps = _select_image_steps(train)
        config = {**config, "preprocessing": {"_target_": "monai.transforms.Compose", "transforms": steps}}
        roots += find_references(steps)
    model_ids = _find_dependencies(train, roots, excluded_ids)
    # Items that were equal in both original configs are shared, as are items that an overlay added.
    shared_ids = {key for key in train if key not in initial_train or config.get(key, ...) == initial_train[key]}
    copied_ids = (model_ids | shared_ids | (config.keys() & resolved_ids)).difference(private_ids)
    return {**config, **{key: value for key, value in train.items() if key in copied_ids}}


def check_preprocessing(train: Config, inference: Config) -> None:
    """Reject preprocessing that training or validation would apply and inference would not."""
    if _has_segmentation_writer(inference):
        _select_image_steps(train)
        if train["validate"]["preprocessing"] != f"@{PREPROCESSING_ID}":
            raise InputError(
                f"validate#preprocessing: would apply to validation only; edit {PREPROCESSING_ID} instead, "
                "which training, validation, inference and evaluation share"
            )
        return
    inference_steps = _list_steps(inference["preprocessing"], inference)
    inline_steps = {step.get("_target_"): step for step in inference_steps if isinstance(step, Mapping)}
    for step in _list_steps(train[PREPROCESSING_ID], train):
        arguments = _get_arguments(step, train)
        target = str(arguments.get("_target_", step))
        # A loader may have further arguments for the labels, but none that differs from its inference counterpart.
        is_same_loader = target.rpartition(".")[2].startswith("Load") and all(
            arguments.get(name) == value for name, value in inline_steps.get(target, {}).items()
        )
        if step not in inference_steps and not is_same_loader:
            raise InputError(
                f"{PREPROCESSING_ID}: this bundle would not apply {target} in both training and inference; "
                "change its preprocessing through its settings"
            )


def _has_segmentation_writer(config: Config) -> bool:
    return _get_arguments(config.get("writer"), config).get("_target_") == SEGMENTATION_WRITER


def _select_image_steps(train: Config) -> list[Any]:
    """Return the steps of the training preprocessing that apply to a case without a label."""
    steps = []
    for step in _list_steps(train[PREPROCESSING_ID], train):
        arguments = _get_arguments(step, train)
        keys = arguments.get("keys", [])
        keys = [keys] if isinstance(keys, str) else keys
        if arguments.get("source_key", arguments.get("label_key")) == "label" and "image" in keys:
            raise InputError(f"{PREPROCESSING_ID}: {arguments['_target_']} needs the label, which inference lacks")
        if "label" not in keys:
            steps.append(step)
        elif len(keys) > 1:
            steps.append({**arguments, "allow_missing_keys": True})
    return steps


def _list_steps(item: Any, config: Config) -> list[Any]:
    """Return the transforms of `item`, with nested Compose blocks flattened."""
    arguments = _get_arguments(item, config)
    if arguments.keys() != {"_target_", "transforms"} or not str(arguments["_target_"]).endswith("Compose"):
        return [item]
    transforms = _resolve_reference(arguments["transforms"], config)
    return (
        [step for part in transforms for step in _list_steps(part, config)] if isinstance(transforms, list) else [item]
    )


def _resolve_reference(item: Any, config: Config) -> Any:
    while isinstance(item, str) and item.startswith("@") and item[1:] in config:
        item = config[item[1:]]
    return item


def _get_arguments(item: Any, config: Config) -> Config:
    item = _resolve_reference(item, config)
    return item if isinstance(item, Mapping) else {}


def _find_dependencies(config: Config, roots: Iterable[str], excluded_ids: Collection[str]) -> set[str]:
    """Return `roots` and every id that they reference, directly or transitively."""
    dependencies, pending = set(), list(roots)
    while pending:
        key = pending.pop()
        if key in config and key not in dependencies and key not in excluded_ids:
            dependencies.add(key)
            pending += find_references(config[key])
    return dependencies
