"""The CRF over a slide's patch grid: thesis, section 3.3.2."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type
from scipy import ndimage

from monai_ext.data import InputError
from monai_ext.ops import GaussianKernel, dense_crf
from monai_ext.ops.crf.graph import RANGE_TOLERANCE
from monai_ext.ops.crf.mean_field import check_schedule
from monai_ext.ops.crf.selection import sample_balanced_indices, select_best_channels
from monai_ext.transforms.dense_crf import convert_value_errors
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = ["SlideCRF", "SlideCRFSettings", "SlideCRFd"]

FORMAT_VERSION = 1
TRIMMABLE_UM, MAX_TRIM_FRACTION = 1000, 0.1  # a confident lesion above this length may lose this fraction of its cells


@dataclass(frozen=True)
class SlideCRFSettings:
    """The JSON-serializable settings of `SlideCRF`.

    Args:
        cell_um: the side of a grid cell: the stride times the µm/px.
        sigma: the three kernels' width in cells (sigma alpha).
        smoothness_weight: the weight of the kernel on position alone (w1).
        low_weight: the weight of the kernel on the low-level descriptors (w2).
        high_weight: the weight of the kernel on the high-level descriptors (w3).
        low_sigma: the second kernel's width in standard deviations of its features (sigma beta).
        high_sigma: the same for the third (sigma gamma).
        features: the number of channels used per descriptor.
        iterations: the number of mean-field steps.
        solver: "standard", or "proximal" as in the thesis.
        threshold: the probability above which a cell is positive.
        confident: the minimum probability of a confident cell.
        protected_um: a confident lesion of at least this extent is never erased. The default is less than the 200 µm
            of the smallest micrometastasis, as a grid measures a lesion coarsely.
    """

    cell_um: float = 31.4
    sigma: float = 2.0
    smoothness_weight: float = 1.0
    low_weight: float = 2.0
    high_weight: float = 2.0
    low_sigma: float = 1.0
    high_sigma: float = 1.0
    features: int = 5
    iterations: int = 30
    solver: str = "standard"
    threshold: float = 0.5
    confident: float = 0.9
    protected_um: float = 150.0

    def __post_init__(self) -> None:
        with convert_value_errors("slide CRF settings"):
            check_schedule(self.iterations, self.solver)
            if not isinstance(self.features, Integral) or self.features < 1:
                raise ValueError(f"features must be a positive integer, got {self.features!r}")
            for field in fields(self):
                value, may_be_zero = getattr(self, field.name), field.name.endswith(("_weight", "protected_um"))
                if field.type is float and not (
                    isinstance(value, Real) and math.isfinite(value) and (value > 0 or (may_be_zero and value == 0))
                ):
                    constraint = "0 or more" if may_be_zero else "above 0"
                    raise ValueError(f"{field.name} must be a finite number, {constraint}, got {value!r}")
                if isinstance(value, np.generic):  # NumPy scalars are not JSON-serializable
                    object.__setattr__(self, field.name, value.item())
            if not self.threshold <= self.confident <= 1:
                raise ValueError(f"expected threshold <= confident <= 1, got {self.threshold} and {self.confident}")

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Create settings from `values`, with defaults for missing fields."""
        arguments, field_names = dict(values), [field.name for field in fields(cls)]
        if (version := arguments.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"slide CRF settings: format_version is {version!r}; this release reads {FORMAT_VERSION}")
        if unknown := [name for name in arguments if name not in field_names]:
            raise InputError(f"slide CRF settings: unknown field {unknown[0]!r}; expected {', '.join(field_names)}")
        return cls(**arguments)


class SlideCRF(Transform):
    """Refine a slide's grid of tumor probabilities with the three kernels of Eq. 3.11.

    A call takes `tumor` and `tissue`, each (H, W) or (1, H, W), and the network's `low`- and `high`-level descriptors.
    Each of those is (channels, H, W), or (channels, N) for the N tissue cells in row order, or None to drop its kernel.
    The channels with the highest mutual information with `tumor` are selected for each slide. A slide with no positive
    cell is returned unchanged. Background cells are set to 0.

    Departures from the thesis: void cells are certain, so they are left out of the graph; features are
    standardized; kernels are exact where they are narrow; and a confident lesion is never erased. Up to 1 mm none
    of its cells is lowered. A longer one may lose a tenth of them, and is restored whole if it loses more.

    Example:
        >>> tumor = np.full((9, 9), 0.1)
        >>> tumor[4, 4] = 0.7
        >>> bool(SlideCRF()(tumor, np.ones((9, 9)))[4, 4] < 0.5)
        True
    """

    def __init__(self, settings: SlideCRFSettings | Mapping[str, Any] | None = None) -> None:
        if not isinstance(settings, SlideCRFSettings):
            settings = SlideCRFSettings.from_dict(settings or {})
        self.settings = settings

    def __call__(  # type: ignore[override]
        self,
        tumor: NdarrayOrTensor,
        tissue: NdarrayOrTensor,
        low: NdarrayOrTensor | None = None,
        high: NdarrayOrTensor | None = None,
    ) -> NdarrayOrTensor:
        refined = SlideGraph(tumor, tissue, low, high, self.settings).refine_tumor(self.settings)
        return convert_to_dst_type(refined.reshape(tumor.shape), tumor, dtype=np.float32)[0]

    def classes(
        self,
        tumor: NdarrayOrTensor,
        tissue: NdarrayOrTensor,
        low: NdarrayOrTensor | None = None,
        high: NdarrayOrTensor | None = None,
    ) -> np.ndarray:
        """Return the refined (3, H, W) probabilities of normal, tumor and void."""
        graph = SlideGraph(tumor, tissue, low, high, self.settings)
        refined = graph.refine_tumor(self.settings)
        return np.stack([graph.tissue - refined, refined, ~graph.tissue])


class SlideCRFd(DictionaryTransform):
    """Dictionary form of `SlideCRF`. A descriptor's key may be None."""

    def __init__(
        self,
        keys: KeysCollection,
        tissue_key: str = "tissue",
        low_key: str | None = "low",
        high_key: str | None = "high",
        settings: SlideCRFSettings | Mapping[str, Any] | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, SlideCRF(settings), allow_missing_keys, [tissue_key, low_key, high_key])


class SlideGraph:
    """A slide's validated grids and selected features. Of the settings, only `features` and `threshold` affect them."""

    def __init__(self, tumor: Any, tissue: Any, low: Any, high: Any, settings: SlideCRFSettings) -> None:
        with convert_value_errors("slide CRF"):
            grid = convert_to_grid(tumor, "tumor")
            self.tissue = convert_to_grid(tissue, "tissue", grid.shape) != 0
            self.tumor = np.where(self.tissue, grid, 0).astype(np.float32)
            if not (np.abs(self.tumor - 0.5) <= 0.5 + RANGE_TOLERANCE).all():
                raise ValueError(f"tumor must lie from 0 to 1, got {self.tumor.min():.4g} to {self.tumor.max():.4g}")
            self.tumor = self.tumor.clip(0, 1)
            self.has_positive = bool((self.tumor > settings.threshold).any())
            self.low = self._select_features(low, "low", settings)
            self.high = self._select_features(high, "high", settings)

    def create_kernels(self, settings: SlideCRFSettings) -> list[GaussianKernel]:
        kernels = [GaussianKernel(settings.smoothness_weight, settings.sigma)]
        if self.low is not None:
            kernels.append(GaussianKernel(settings.low_weight, settings.sigma, self.low, settings.low_sigma))
        if self.high is not None:
            kernels.append(GaussianKernel(settings.high_weight, settings.sigma, self.high, settings.high_sigma))
        return kernels

    def refine_tumor(self, settings: SlideCRFSettings) -> np.ndarray:
        if not self.has_positive:
            return self.tumor.copy()
        prior, kernels = np.stack([1 - self.tumor, self.tumor]), self.create_kernels(settings)
        with convert_value_errors("slide CRF"):
            refined = dense_crf(prior, kernels, settings.iterations, mask=self.tissue, solver=settings.solver)[1]
        return np.where(_find_protected_cells(self.tumor, refined, settings), np.maximum(refined, self.tumor), refined)

    def _select_features(self, descriptors: Any, name: str, settings: SlideCRFSettings) -> np.ndarray | None:
        """Return the selected channels as standardized maps, reading only those and a sample of `descriptors`."""
        if descriptors is None:
            return None
        descriptors, tissue_indices = _to_array(descriptors), np.nonzero(self.tissue)
        probability = self.tumor[tissue_indices]
        if descriptors.shape[1:] not in (self.tissue.shape, probability.shape) or not len(descriptors):
            raise ValueError(
                f"expected {name} shaped (channels, {', '.join(map(str, self.tissue.shape))}), or "
                f"(channels, {len(probability)}) for the tissue alone, got {descriptors.shape}"
            )
        if not self.has_positive:
            return None
        index = tissue_indices if descriptors.ndim == 3 else (np.arange(len(probability)),)
        cells = sample_balanced_indices(probability, settings.threshold)
        sample = descriptors[(slice(None), *(axis[cells] for axis in index))].astype(np.float32)
        channels = select_best_channels(sample, probability[cells], settings.features)
        maps = np.zeros((len(channels), *self.tissue.shape), np.float32)
        for features, channel in zip(maps, channels, strict=True):
            # On the balanced sample, the scale does not depend on how much of the slide is tumor.
            mean, std = sample[channel].mean(dtype=np.float64), sample[channel].std(dtype=np.float64)
            features[tissue_indices] = (descriptors[channel][index] - mean) / (std or 1)
        return maps


def convert_to_grid(values: Any, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Convert (H, W) or (1, H, W) `values` to an (H, W) array, and check it against `shape` if that is given."""
    array = _to_array(values)
    grid = array[0] if array.ndim == 3 and len(array) == 1 else array
    if grid.ndim != 2 or shape not in (None, grid.shape):
        raise ValueError(f"expected {name} shaped {shape or '(H, W)'}, got {array.shape}")
    return grid


def _to_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _find_protected_cells(tumor: np.ndarray, refined: np.ndarray, settings: SlideCRFSettings) -> np.ndarray:
    """Return the mask of the confident lesions, except long ones that lost at most `MAX_TRIM_FRACTION` of their cells.

    A confident lesion spans `protected_um`, and is a region of confident cells, or of positive cells of which at
    least half are confident.
    """
    confident, protected = tumor >= settings.confident, np.zeros(tumor.shape, bool)
    lowered = refined < np.minimum(tumor, settings.confident)
    for cells in (confident, tumor > settings.threshold):
        labels, count = ndimage.label(cells, np.ones((3, 3)))
        if count:
            boxes, lesion_indices = ndimage.find_objects(labels), labels[cells] - 1
            sides = settings.cell_um * np.array([[axis.stop - axis.start for axis in box] for box in boxes])
            areas = np.bincount(lesion_indices)
            is_confident = np.bincount(lesion_indices, confident[cells]) / areas >= 0.5
            lowered_fraction = np.bincount(lesion_indices, lowered[cells]) / areas
            is_trimmed = (sides.max(1) > TRIMMABLE_UM) & (lowered_fraction <= MAX_TRIM_FRACTION)
            is_large = np.hypot(*sides.T) >= settings.protected_um
            protected[cells] |= (is_large & is_confident & ~is_trimmed)[lesion_indices]
    return protected
