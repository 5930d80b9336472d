"""The logic of Reinhard's, Macenko's and Vahadane's methods. The transforms in `classical` document them."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from monai_ext.data import InputError
from monai_ext.ops.stain.reinhard import LabMoments, compute_lab_moments, transfer_moments
from monai_ext.ops.stain.samples import TissuePixels, sample_tissue
from monai_ext.ops.stain.separation import DEFAULT_STAINS, StainFit, fit_macenko, fit_vahadane, transfer_stains
from monai_ext.transforms.stain.method import Arrays, Reference, StainMethod
from monai_ext.transforms.stain.statistics import StainStatistics
from monai_ext.utils.arrays import Array

# Fitted to a region of Camelyon17's patient 97, node 3 (CC0).
_LYMPH_NODE_MOMENTS = LabMoments(
    np.array([56.82, 28.58, -26.12]), np.array([15.29, 8.68, 8.28]), np.array([-0.51, 0.91])
)
_LYMPH_NODE_STAINS = StainFit(np.array([[0.5596, 0.3043], [0.7626, 0.9041], [0.3245, 0.3]]), np.array([2.086, 1.129]))


class PixelMethod(StainMethod):
    """Base class of the methods that fit a sample of tissue pixels and have a default reference."""

    default_reference: Arrays
    sample_size = 8192

    def __init__(self, reference: Reference | None = None, max_value: float | None = None) -> None:
        default_statistics = StainStatistics.from_arrays(self.method, self.default_reference)
        self.shapes = {name: array.shape for name, array in self.default_reference.items()}
        super().__init__(default_statistics if reference is None else reference, max_value)

    @abstractmethod
    def fit_pixels(self, pixels: TissuePixels) -> Arrays:
        """Compute the statistics of (3, N) uint8 tissue `pixels`, or of each sample of a batch."""

    def sample_pixels(self, tiles: Sequence[Array]) -> np.ndarray | None:
        """Return the (3, N) uint8 tissue pixels that `tiles` are fitted on, or None without tissue."""
        return sample_tissue(tiles, self.sample_size * min(len(tiles), 8))

    def fit_tiles(self, tiles: Sequence[Array]) -> Arrays | None:
        pixels = self.sample_pixels(tiles)
        return None if pixels is None else self.fit_pixels(pixels)


class ReinhardMethod(PixelMethod):
    """`ReinhardNormalize` for NumPy arrays."""

    method = "reinhard"
    default_reference = _LYMPH_NODE_MOMENTS._asdict()
    optional_names = frozenset({"correlation"})
    sample_size = 4096

    def fit_pixels(self, pixels: TissuePixels) -> Arrays:
        return compute_lab_moments(pixels)._asdict()

    def transfer(self, tile: Array, source: Arrays) -> Array:
        names = source.keys() & self.target.keys()
        return transfer_moments(
            tile, *(LabMoments(**{name: arrays[name] for name in names}) for arrays in (source, self.target))
        )


class _SeparatingMethod(PixelMethod):
    """Base class of the methods that estimate two stain vectors and replace them with those of the reference."""

    def transfer(self, tile: Array, source: Arrays) -> Array:
        return transfer_stains(tile, StainFit(**source), StainFit(**self.target))


class MacenkoMethod(_SeparatingMethod):
    """`MacenkoNormalize` for NumPy arrays."""

    method = "macenko"
    default_reference = DEFAULT_STAINS._asdict()

    def fit_pixels(self, pixels: TissuePixels) -> Arrays:
        return fit_macenko(pixels)._asdict()


class VahadaneMethod(_SeparatingMethod):
    """`VahadaneNormalize` for NumPy arrays."""

    method = "vahadane"
    default_reference = _LYMPH_NODE_STAINS._asdict()

    def __init__(
        self, reference: Reference | None = None, max_value: float | None = None, sparsity: float = 0.1
    ) -> None:
        if not sparsity >= 0:
            raise InputError(f"sparsity must be non-negative, got {sparsity}")
        self.sparsity = float(sparsity)
        super().__init__(reference, max_value)

    def fit_pixels(self, pixels: TissuePixels) -> Arrays:
        return fit_vahadane(pixels, self.sparsity)._asdict()
