"""The base class of the learned normalizers: weight loading, blockwise classification and background blending."""

import copy
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from monai_ext.data import InputError, reading
from monai_ext.networks.stain.model import StainModel
from monai_ext.ops.stain.detail import CELL_SIZE, DETAIL_MARGIN, restore_detail
from monai_ext.ops.stain.pixels import convert_to_uint8, convert_to_unit_range, find_tissue_pixels, preserve_background
from monai_ext.ops.stain.samples import MIN_TISSUE_FRACTION, MIN_TISSUE_PIXELS
from monai_ext.transforms.stain.base import Arrays, Reference, StainNormalizer
from monai_ext.transforms.stain.statistics import StainStatistics
from monai_ext.utils.builtin_bundles import get_builtin_weights
from monai_ext.utils.files import StrPath
from monai_ext.utils.state_dicts import extract_state_dict

__all__ = ["LearnedNormalizer"]

ColorMap = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

SAMPLE_SIZE = 2**15
BLOCK_SIZE = 512  # the network's working set stays in cache, and its memory is bounded
BAND_PIXELS = 2**16
GPU_BLOCK_SIZE, GPU_BAND_PIXELS = 2048, 2**22  # on a GPU, a kernel launch costs more than a cache miss
BACKGROUND_DARKNESS = 0.08
FULL_EFFECT_QUANTILE = 0.6  # of the tissue's darkness
_DEVICE_LOCK = threading.Lock()


class LearnedNormalizer(StainNormalizer):
    """A normalizer whose color map depends on the per-pixel tissue class that a `StainModel` predicts.

    Its statistics are those of the model, plus ``level``, which centers the network input, and ``pale``, the darkness
    above which the map has full weight. These two are used only for the source image. The reference's ``detail`` is
    that of the network that fitted it, so a saved reference keeps giving the same colors.

    Args:
        reference: see `StainNormalizer`. Defaults to the template that was saved with the weights.
        network: defaults to the default architecture with the built-in weights. It is copied, not modified.
        weights: path of a state dictionary to load into the network, such as a run's ``models/model.pt``.
        max_value: see `StainNormalizer`.

    Attributes:
        model: the class of the network.
    """

    model: ClassVar[Callable[[], StainModel]]
    optional_names = frozenset({"detail"})

    def __init__(
        self,
        reference: Reference | None = None,
        network: StainModel | None = None,
        weights: StrPath | None = None,
        max_value: float | None = None,
    ) -> None:
        with torch.random.fork_rng(devices=[]):  # construction must not advance the global random state
            self.network = type(self).model() if network is None else copy.deepcopy(network)
        if network is None and weights is None:
            weights = get_builtin_weights(f"he_stain_{self.method}")
        if weights is not None:
            with reading(weights, f"the weights of this {type(self.network).__name__}"):
                checkpoint = torch.load(Path(weights), map_location="cpu", weights_only=True)
                self.network.load_state_dict(extract_state_dict(checkpoint, self.network.state_dict(), weights))
        self.network.eval().requires_grad_(False)
        stride = math.lcm(self.network.classifier.stride, CELL_SIZE)
        self.margin = math.ceil((self.network.classifier.margin + DETAIL_MARGIN) / stride) * stride
        self.shapes = {**self.network.shapes, "level": (2,), "pale": (), "detail": ()}
        super().__init__(self._get_template_statistics() if reference is None else reference, max_value)

    @abstractmethod
    def recolouring(self, source: Arrays, device: torch.device) -> ColorMap:
        """Return a function that maps (1, 3, H, W) float pixels and their class probabilities to the target colors."""

    @torch.no_grad()
    def fit_tiles(self, tiles: Sequence[torch.Tensor]) -> Arrays | None:
        with _disable_autocast(tiles[0]):
            return self._fit_and_classify(tiles)[0]

    @torch.no_grad()
    def transfer(self, tile: torch.Tensor, source: Arrays) -> torch.Tensor:
        with _disable_autocast(tile):
            return self._recolor_tile(tile, self._classify_pixels(tile, source["level"]), source)

    @torch.no_grad()
    def normalize_tile(self, tile: torch.Tensor) -> torch.Tensor:
        with _disable_autocast(tile):
            source, classes = self._fit_and_classify([tile])
            return tile if source is None else self._recolor_tile(tile, classes[0], source)

    def describe(self, tiles: Sequence[torch.Tensor], classes: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Compute the model's statistics, with batch size 1, from `tiles` and their (K, H, W) class probabilities."""
        pixels = _sample_grid(tiles)
        return self.network.describe(pixels, _sample_grid(classes), self.network.pixel_weights(pixels))

    def _get_template_statistics(self) -> StainStatistics:
        arrays = {name: value.cpu().numpy() for name, value in self.network.template().items()}
        if not any(value.any() for value in arrays.values()):
            raise InputError(f"{type(self.network).__name__} has no template: pass weights or reference")
        arrays |= {"level": np.array([0, 1]), "pale": np.array(1), "detail": np.array(self.network.detail)}
        return StainStatistics.from_arrays(self.method, arrays)

    def _fit_and_classify(self, tiles: Sequence[torch.Tensor]) -> tuple[Arrays | None, list[torch.Tensor]]:
        pixels = _sample_grid(tiles)
        is_tissue = find_tissue_pixels(pixels)
        if is_tissue.sum() < max(MIN_TISSUE_PIXELS, MIN_TISSUE_FRACTION * is_tissue.numel()):
            return None, []
        level = self.network.level(pixels)[0].cpu().double().numpy()
        classes = [self._classify_pixels(tile, level) for tile in tiles]
        arrays = {name: value[0].cpu().double().numpy() for name, value in self.describe(tiles, classes).items()}
        darkness_threshold = np.quantile((1 - pixels.mean(1))[is_tissue].cpu().double().numpy(), FULL_EFFECT_QUANTILE)
        arrays |= {"level": level, "pale": np.array(darkness_threshold), "detail": np.array(self.network.detail)}
        return arrays, classes

    def _classify_pixels(self, tile: torch.Tensor, level: np.ndarray) -> torch.Tensor:
        network = self.network
        with _DEVICE_LOCK:  # threads share the network, and must not use it during a device transfer
            if next(network.parameters()).device != tile.device:
                network.to(tile.device)
        classes = torch.empty(network.classifier.classes, *tile.shape[1:], device=tile.device)
        levels = torch.tensor(level[None], dtype=torch.float32, device=tile.device)
        block_size, margin = BLOCK_SIZE if tile.is_cpu else GPU_BLOCK_SIZE, network.classifier.margin
        for rows, padded_rows, inner_rows in _split_axis(tile.shape[1], block_size, margin):
            for columns, padded_columns, inner_columns in _split_axis(tile.shape[2], block_size, margin):
                rgb = convert_to_unit_range(tile[None, :, padded_rows, padded_columns])
                block = network.without_pink_nuclei(rgb, network(network.centred(rgb, levels)))
                classes[:, rows, columns] = block[0, :, inner_rows, inner_columns]
        return classes

    def _recolor_tile(self, tile: torch.Tensor, classes: torch.Tensor, source: Arrays) -> torch.Tensor:
        color_map = self.recolouring(source, tile.device)
        ramp = max(float(source["pale"]) - BACKGROUND_DARKNESS, 0.05)
        result = torch.empty_like(tile)
        band_height = max(1, (BAND_PIXELS if tile.is_cpu else GPU_BAND_PIXELS) // tile.shape[2])
        for start in range(0, tile.shape[1], band_height):
            rows = slice(start, start + band_height)
            pixels = convert_to_unit_range(tile[None, :, rows])
            # The map's weight rises from 0 on the background to 1 in light tissue, which avoids a visible edge.
            background_weight = (
                ((pixels.mean(1, keepdim=True) - (1 - BACKGROUND_DARKNESS - ramp)) / ramp).clamp_(0, 1).square_()
            )
            changed = preserve_background(
                pixels, color_map(pixels, classes[None, :, rows]).lerp_(pixels, background_weight)
            )[0]
            result[:, rows] = convert_to_uint8(changed) if tile.dtype == torch.uint8 else changed
        return _restore_detail_in_bands(tile, result, float(self.target.get("detail", 0)), band_height)


def _disable_autocast(tile: torch.Tensor) -> AbstractContextManager:
    """Return a context without the caller's mixed precision, which the statistics and color maps do not support."""
    device_type = tile.device.type
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()


def _restore_detail_in_bands(tile: torch.Tensor, mapped: torch.Tensor, fraction: float, height: int) -> torch.Tensor:
    if not fraction:
        return mapped
    bands = _split_axis(tile.shape[1], max(height // CELL_SIZE, 32) * CELL_SIZE, DETAIL_MARGIN)
    return torch.cat(
        [restore_detail(tile[:, rows], mapped[:, rows], fraction)[:, inner_rows] for _, rows, inner_rows in bands], 1
    )


def _sample_grid(images: Sequence[torch.Tensor]) -> torch.Tensor:
    """Sample a regular grid of pixels from each (C, H, W) image, and concatenate them to (1, C, 1, N) floats."""
    step = (
        math.isqrt(sum(image[0].numel() for image in images) // SAMPLE_SIZE) | 1
    )  # odd, to avoid aliasing with JPEG blocks
    return torch.cat([convert_to_unit_range(image[:, ::step, ::step]).flatten(1) for image in images], 1)[None, :, None]


def _split_axis(size: int, block_size: int, margin: int) -> list[tuple[slice, slice, slice]]:
    """Return, for each block of an axis, its slice, its slice with `margin`, and the former relative to the latter."""
    blocks = []
    for start in range(0, size, block_size):
        padded_start = max(0, start - margin)
        inner = slice(start - padded_start, start - padded_start + block_size)
        blocks.append((slice(start, start + block_size), slice(padded_start, start + block_size + margin), inner))
    return blocks
