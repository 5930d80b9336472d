"""Find and read an encoder's files, without running code from them."""

import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch

from monai_ext.data import InputError, reading

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# The keys under which training frameworks store a network, the preferred copy first.
CONTAINER_KEYS = ("teacher", "state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "network")


def find_model_file(source: Path | str, file_names: Sequence[str]) -> Path | None:
    """Return the first of `file_names` that exists in the directory or Hub id `source`, downloading it once."""
    if isinstance(source, Path):
        return next((source / name for name in file_names if (source / name).is_file()), None)
    from huggingface_hub import errors, hf_hub_download

    repository, _, revision = source.partition("@")
    for name in file_names:
        try:
            return Path(hf_hub_download(repository, name, revision=revision or None))
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:
            if name != file_names[-1] and isinstance(error, errors.LocalEntryNotFoundError):
                continue  # offline, the cache may have the next file
            raise describe_download_error(source, error) from error
    return None


def describe_download_error(name: str, error: Exception) -> InputError:
    """Return the `InputError` for a failed download of the encoder `name`."""
    return InputError(
        f"encoder {name}: cannot be downloaded ({type(error).__name__}). Check the name and the connection, run "
        "'hf auth login' for a gated model, or use a local checkpoint"
    )


def read_checkpoint(source: Path | str, expected_keys: Collection[str]) -> dict[str, torch.Tensor]:
    """Return the tensors of a file, directory or Hub id, without the prefix that precedes `expected_keys`."""
    from safetensors.torch import load_file

    path = source if isinstance(source, Path) and not source.is_dir() else find_model_file(source, WEIGHT_FILES)
    if path is None:
        raise InputError(f"{source}: has neither {' nor '.join(WEIGHT_FILES)}; name the file in the option 'weights'")
    with reading(path, "weights"):
        if path.suffix.lower() == ".safetensors":
            content = load_file(path)
        elif unsafe_names := _list_unsafe_globals(path):
            raise InputError(
                f"{path}: contains the Python object {unsafe_names[0]}, which is never loaded; save a state_dict"
            )
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        while key := next((key for key in CONTAINER_KEYS if isinstance(content.get(key), Mapping)), None):
            content = content[key]  # type: ignore[assignment]
        tensors = {key: value for key, value in content.items() if isinstance(value, torch.Tensor)}
    # "module." comes from DistributedDataParallel, and "backbone." from self-supervised training.
    prefixes = dict.fromkeys(key[:index] for key in tensors for index in range(len(key)) if key[:index][-1:] in ".")
    prefix = max(prefixes, key=lambda prefix: sum(prefix + key in tensors for key in expected_keys), default="")
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _list_unsafe_globals(path: Path) -> list[str]:
    """`torch.load` would reject them too, with a message that suggests disabling ``weights_only``."""
    return torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
