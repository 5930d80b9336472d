"""JSON-serializable color statistics of an image."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from monai_ext.data import InputError, reading, write_json
from monai_ext.utils.files import StrPath

__all__ = ["StainStatistics"]

FORMAT_VERSION = 1


class StainStatistics(dict[str, Any]):
    """A JSON-serializable dictionary of ``format_version``, ``method`` and named lists of numbers."""

    @classmethod
    def from_arrays(cls, method: str, arrays: Mapping[str, np.ndarray]) -> Self:
        """Create statistics of the current format version from the `arrays` that `method` fitted."""
        return cls(format_version=FORMAT_VERSION, method=method, **{k: v.tolist() for k, v in arrays.items()})

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a file that `save` wrote."""
        with reading(path, "stain statistics"):
            return cls(json.loads(Path(path).read_bytes()))

    def save(self, path: StrPath) -> None:
        """Write a JSON file that any normalizer of the same method takes as ``reference``."""
        write_json(path, self)

    def to_arrays(self, method: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        """Convert the values to float64 arrays. Raise `InputError` unless they match `method` and `shapes`."""
        if self.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"the statistics have format_version {self.get('format_version')}; this release reads {FORMAT_VERSION}"
            )
        if self.get("method") != method:
            raise InputError(f"the statistics were fitted for {self.get('method')}, not for {method}")
        arrays = {}
        for name, shape in shapes.items():
            message = f"statistics key '{name}' must be an array of finite numbers with shape {shape}"
            try:
                arrays[name] = np.array(self[name], np.float64)
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(message) from error
            if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
                raise InputError(message)
        return arrays
