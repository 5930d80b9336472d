"""The logic of the stain normalizers, without torch and MONAI."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from monai_ext.data import InputError, split_extension
from monai_ext.transforms.stain.rgb_array import RGBArray, stack_tiles
from monai_ext.transforms.stain.statistics import StainStatistics
from monai_ext.utils.arrays import Array
from monai_ext.utils.files import StrPath

Arrays = dict[str, np.ndarray]
Reference = Array | StrPath | Mapping[str, Any]


class StainMethod(ABC):
    """A stain normalizer whose tiles are NumPy arrays. `StainNormalizer`, whose tiles are tensors, documents it."""

    _input_class: ClassVar[type[RGBArray]] = RGBArray
    method: ClassVar[str]
    shapes: Mapping[str, tuple[int, ...]]
    optional_names: ClassVar[frozenset[str]] = frozenset()
    margin: int = 0

    def __init__(self, reference: Reference, max_value: float | None = None) -> None:
        if max_value is not None and not max_value > 0:
            raise InputError(f"max_value must be positive, got {max_value}")
        self.max_value = max_value
        name = reference if isinstance(reference, str | os.PathLike) else "reference"
        loaded = self._load_reference(reference) if isinstance(reference, str | os.PathLike) else reference
        try:
            statistics = loaded if isinstance(loaded, Mapping) else self._fit_reference(loaded)
            self.target = self._parse_statistics(statistics)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    @abstractmethod
    def fit_tiles(self, tiles: Sequence[Array]) -> Arrays | None:
        """Compute pooled statistics of (3, H, W) `tiles`, uint8 or float32 in [0, 1]. Return None without tissue."""

    @abstractmethod
    def transfer(self, tile: Array, source: Arrays) -> Array:
        """Map `tile` from the `source` statistics to `self.target`. Return a new array: uint8, or float in [0, 1]."""

    @property
    def reference(self) -> StainStatistics:
        """The reference's statistics, to save or to pass as ``reference``."""
        return StainStatistics.from_arrays(self.method, self.target)

    def estimate(self, images: Array | Sequence[Array]) -> StainStatistics | None:
        """Compute the pooled statistics of an image, a batch or a list of images. Return None without tissue."""
        image_list = images if isinstance(images, Sequence) else [images]
        tiles = [tile for image in image_list for tile in self._input_class(image, self.max_value).tiles]
        arrays = self.fit_tiles(tiles) if tiles else None
        return None if arrays is None else StainStatistics.from_arrays(self.method, arrays)

    def apply(self, img: Array, source: Mapping[str, Any] | None) -> Array:
        """Normalize `img` with the `source` statistics from `estimate`, instead of fitting it."""
        arrays = None if source is None else self._parse_statistics(source)
        return self._input_class(img, self.max_value).map(
            lambda tile: tile if arrays is None else self.transfer(tile, arrays)
        )

    def __call__(self, img: Array) -> Array:
        return self._input_class(img, self.max_value).map_batch(self.normalize_batch)

    def normalize_batch(self, tiles: Array) -> Array:
        """Fit and transfer each of (B, 3, H, W) tiles. Override it to vectorize over the batch."""
        return stack_tiles([self.normalize_tile(tile) for tile in tiles])

    def normalize_tile(self, tile: Array) -> Array:
        """Fit and transfer one tile. Override it to reuse intermediate results between the two steps."""
        source = self.fit_tiles([tile])
        return tile if source is None else self.transfer(tile, source)

    def move_to_device(self, pixels: np.ndarray, device: Any) -> Array:
        """Return `pixels` in the array type that `fit_tiles` and `transfer` take."""
        if str(device) != "cpu":
            raise InputError(f"{type(self).__name__} runs only on the CPU, got the device {device}")
        return pixels

    def _parse_statistics(self, statistics: Mapping[str, Any]) -> Arrays:
        missing_names = self.optional_names - statistics.keys()
        shapes = {name: shape for name, shape in self.shapes.items() if name not in missing_names}
        return StainStatistics(statistics).to_arrays(self.method, shapes)

    def _load_reference(self, path: StrPath) -> Any:
        return StainStatistics.load(path) if split_extension(path)[1] == ".json" else self._input_class.read(path)

    def _fit_reference(self, image: Any) -> StainStatistics:
        arrays = self.fit_tiles((image if isinstance(image, RGBArray) else self._input_class(image)).tiles)
        if arrays is None:
            raise InputError("image contains too little H&E-stained tissue to fit a reference")
        return StainStatistics.from_arrays(self.method, arrays)
