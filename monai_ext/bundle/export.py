"""Export a bundle's network, and keep the file only if its output matches the network's."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.bundle import ckpt_export, onnx_export
from monai.utils import safe_eval

from monai_ext.bundle.devices import check_single_process
from monai_ext.bundle.location import (
    METADATA,
    WEIGHTS,
    find_bundle,
    format_suggestion,
    get_config_path,
    list_bundles,
    list_members,
    read_extension_metadata,
    read_metadata,
)
from monai_ext.bundle.weights import load_network
from monai_ext.data import InputError, atomic_write, refuse_to_overwrite
from monai_ext.utils.files import StrPath

__all__ = ["Exported", "export_bundle"]

Forward = Callable[[torch.Tensor], torch.Tensor]
# The batch size and the lengths of the dynamic axes. They are distinct, so that an exporter unifies no two of them.
TRACED_SIZES = (2, 67, 75, 43)
CHECKED_SIZES = ((1, 48, 96, 32), (3, 81, 50, 37))
TOLERANCE = 1e-3  # relative to the largest absolute output


class Exported(NamedTuple):
    """The path of the exported file, and its maximum output error relative to the largest absolute output."""

    path: Path
    difference: float


def export_bundle(bundle: StrPath, file_format: str, output: StrPath | None = None) -> Exported:
    """Export the trained network, without preprocessing and postprocessing, with dynamic batch and spatial axes.

    Args:
        bundle: the name of a built-in bundle, or a bundle directory.
        file_format: ``torchscript``, ``onnx`` or ``pt2``, the format of `torch.export`.
        output: the output file or directory. By default the run's ``models`` directory, or the working directory for a
            built-in bundle.
    """
    check_single_process("exporting")
    if file_format not in _FORMATS:
        raise InputError(f"unknown export format '{file_format}'{format_suggestion(file_format, _FORMATS)}")
    root, (suffix, write) = find_bundle(bundle), _FORMATS[file_format]
    if reason := get_export_restriction(root):
        raise InputError(f"{bundle}: cannot be exported. {reason}")
    default_path = Path(root.name + suffix) if root in list_bundles().values() else root / WEIGHTS.with_suffix(suffix)
    path = default_path if output is None else Path(output)
    path = path / default_path.name if path.is_dir() else path.with_suffix(path.suffix or suffix)
    refuse_to_overwrite([path], "remove it, or name another file with -o")
    network, image = load_network(root), read_metadata(root)["network_data_format"]["inputs"]["image"]
    dynamic_axes = [0, *(axis for axis, length in enumerate(image["spatial_shape"], 2) if isinstance(length, str))]
    with atomic_write(path) as temporary_path, suppress_diagnostics():
        exported = write(root, network, create_example_input(image, TRACED_SIZES), dynamic_axes, temporary_path)
        return Exported(path, compare_outputs(network, exported, image))


def get_export_restriction(bundle: StrPath) -> str | None:
    """Return the reason why `bundle` cannot be exported as a function of one tensor, or None if it can."""
    if list_members(bundle):
        return "It is an ensemble of folds: export the run of each fold."
    return read_extension_metadata(bundle).get("not_exportable")


def create_example_input(image: Mapping[str, Any], sizes: tuple[int, ...]) -> torch.Tensor:
    """Return a random batch with the shape and value range of the metadata entry `image`.

    `sizes` holds the batch size and then the length to use for each ``*`` axis.
    """
    batch_size, *lengths = sizes
    # An axis is a length, "*", or an expression such as "16 * n". NumPy integers bound the cost of "2 ** p".
    variables = dict.fromkeys("pn", np.int32(batch_size + 1))
    shape = [
        length if axis == "*" else int(safe_eval(str(axis), variables, rewrite_np=True))
        for axis, length in zip(image["spatial_shape"], lengths, strict=False)
    ]
    low, high = image["value_range"] or (-2, 2)
    return low + (high - low) * torch.rand(batch_size, image["num_channels"], *shape, generator=torch.Generator())


@torch.no_grad()
def compare_outputs(network: torch.nn.Module, exported: Forward, image: Mapping[str, Any]) -> float:
    """Return the maximum relative error of `exported` at `CHECKED_SIZES`. Above `TOLERANCE`, raise `InputError`."""
    differences = []
    for sizes in CHECKED_SIZES:
        inputs = create_example_input(image, sizes)
        expected, actual = network(inputs), exported(inputs)
        max_error = (actual - expected).abs().max() if actual.shape == expected.shape else torch.inf
        differences.append(float(max_error / expected.abs().max().clamp_min(1e-12)))
        if not differences[-1] <= TOLERANCE:
            raise InputError(
                f"the exported network differs from the original for input shape {list(inputs.shape)}: "
                f"relative error {differences[-1]:.2g}, tolerance {TOLERANCE}"
            )
    return max(differences)


@contextmanager
def suppress_diagnostics() -> Iterator[None]:
    """Suppress MONAI's step-by-step log messages and PyTorch's TorchScript deprecation warnings."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _build_export_arguments(root: Path, path: Path) -> dict[str, Any]:
    files = {"config_file": get_config_path(root, "inference"), "meta_file": root / METADATA}
    files |= {"ckpt_file": root / WEIGHTS, "filepath": path}
    return {"net_id": "network_def", **{name: str(file) for name, file in files.items()}}


def has_torchscript() -> bool:
    """Whether the installed PyTorch can compile TorchScript, which 2.16 removes."""
    return hasattr(torch.jit, "script")


def _write_torchscript(root: Path, _network: Any, _example: Any, _dynamic_axes: Any, path: Path) -> Forward:
    if not has_torchscript():
        raise InputError(f"torch {torch.__version__} has no TorchScript: use the format 'pt2' or 'onnx'")
    ckpt_export(**_build_export_arguments(root, path))
    return torch.jit.load(path)


def _write_onnx(root: Path, _network: Any, example: torch.Tensor, dynamic_axes: list[int], path: Path) -> Forward:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise InputError(
            "checking an ONNX export requires the package onnxruntime, which is not installed: run "
            "'pip install onnxruntime'. If it has no build for this Python, use Python 3.14 or the format 'pt2'"
        ) from error

    options = {
        "input_names": ["image"],
        "output_names": ["pred"],
        "dynamic_shapes": ({axis: f"size_{axis}" if axis else "batch" for axis in dynamic_axes},),
        "external_data": False,
        "verbose": False,
    }
    # MONAI passes the options to PyTorch only with use_trace; the exporter is torch.export either way.
    onnx_export(
        **_build_export_arguments(root, path), input_shape=example.shape, use_trace=True, converter_kwargs=options
    )
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {"image": inputs.numpy()})[0])


def _write_program(_root: Path, network: Any, example: torch.Tensor, dynamic_axes: list[int], path: Path) -> Forward:
    axes = dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC)
    torch.export.save(torch.export.export(network, (example,), dynamic_shapes=(axes,)), path)
    return torch.export.load(path).module()


_FORMATS: dict[str, tuple[str, Callable[..., Forward]]] = {
    "torchscript": (".ts", _write_torchscript),
    "onnx": (".onnx", _write_onnx),
    "pt2": (".pt2", _write_program),
}
