"""Extract a network's weights from the checkpoints that common training loops write."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

# In order of preference. "parts" is the section of a run's checkpoint.pt that contains "network".
WRAPPER_KEYS = (
    *("model", "state_dict", "model_state_dict", "model_state", "network", "net", "network_weights", "weights"),
    *("module", "parts"),
)


def extract_state_dict(checkpoint: Any, expected_keys: Collection[str], path: StrPath) -> dict[str, torch.Tensor]:
    """Return the tensors of `checkpoint`, without a wrapping dictionary or a key prefix such as ``module.``.

    Args:
        checkpoint: the content of a weights file.
        expected_keys: the keys of the network's state dictionary, which determine the prefix.
        path: the file's path, for the error message.
    """
    while isinstance(checkpoint, Mapping) and (
        wrapper_key := next((key for key in WRAPPER_KEYS if isinstance(checkpoint.get(key), Mapping)), None)
    ):
        checkpoint = checkpoint[wrapper_key]
    items = checkpoint.items() if isinstance(checkpoint, Mapping) else ()
    # torch.compile inserts _orig_mod at the depth of each compiled module.
    tensors = {str(key).replace("_orig_mod.", ""): value for key, value in items if torch.is_tensor(value)}
    if not tensors:
        raise InputError(f"{path}: contains no state dictionary, neither directly nor under {', '.join(WRAPPER_KEYS)}")
    prefixes = {"", *(key[: index + 1] for key in tensors for index, character in enumerate(key) if character == ".")}
    prefix = max(sorted(prefixes), key=lambda prefix: sum(prefix + key in tensors for key in expected_keys))
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
