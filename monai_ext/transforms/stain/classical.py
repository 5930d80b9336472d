"""The normalizers that need no training: Reinhard, Macenko and Vahadane."""

import torch
from monai.config import KeysCollection

from monai_ext.ops.stain.sample_batch import sample_tissue_batch
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.stain.base import Reference, StainNormalizer
from monai_ext.transforms.stain.classical_methods import MacenkoMethod, PixelMethod, ReinhardMethod, VahadaneMethod
from monai_ext.transforms.stain.method import StainMethod

__all__ = [
    "MacenkoNormalize",
    "MacenkoNormalized",
    "ReinhardNormalize",
    "ReinhardNormalized",
    "VahadaneNormalize",
    "VahadaneNormalized",
]

CHUNK_PIXELS = 2**24  # bounds the GPU memory of a batch


class _PixelNormalizer(PixelMethod, StainNormalizer):
    """A `PixelMethod` that fits a whole batch at once on a GPU."""

    def normalize_batch(self, tiles: torch.Tensor) -> torch.Tensor:
        if tiles.is_cpu or not self._supports_batched_fit():  # on a CPU, one Numba pass per tile is faster
            return super().normalize_batch(tiles)
        chunks = [self._normalize_on_device(chunk) for chunk in tiles.split(CHUNK_PIXELS // tiles[0, 0].numel() or 1)]
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

    def _supports_batched_fit(self) -> bool:
        """Return False if a subclass overrides a method that processes single tiles."""
        steps = self.normalize_tile, self.fit_tiles, self.transfer
        return all(step.__module__ in (PixelMethod.__module__, StainMethod.__module__) for step in steps)

    def _normalize_on_device(self, tiles: torch.Tensor) -> torch.Tensor:
        sample, has_tissue = sample_tissue_batch(tiles, self.sample_size)
        normalized = self.transfer(tiles.movedim(1, 0), self.fit_pixels(sample)).movedim(0, 1)
        return torch.where(has_tissue[:, None, None, None], normalized, tiles).contiguous()


class ReinhardNormalize(ReinhardMethod, _PixelNormalizer):
    """Match the mean and standard deviation of each CIELAB channel to the reference (Reinhard et al. 2001).

    Unlike the paper, it uses CIELAB instead of lαβ, also matches the correlation of a and b with L, fits tissue pixels
    only, preserves the background, and limits the gain of each channel to 4. See `StainNormalizer` for the arguments.
    """


class MacenkoNormalize(MacenkoMethod, _PixelNormalizer):
    """Estimate the stain vectors from the extreme hues, and replace them with the reference's (Macenko et al. 2009).

    Unlike the paper, it fits a sample of tissue pixels, preserves the background, and does not amplify an absent
    stain. See `StainNormalizer` for the arguments.

    Example:
        >>> from monai_ext.phantoms import histology_phantom
        >>> MacenkoNormalize()(histology_phantom(64).image).shape
        (3, 64, 64)
    """


class VahadaneNormalize(VahadaneMethod, _PixelNormalizer):
    """Estimate the stain vectors by sparse non-negative factorization, and replace them (Vahadane et al. 2016).

    It has the same deviations from its paper as `MacenkoNormalize`. In addition, the factorization is initialized
    with Macenko's estimate, so it is deterministic, and the image is unmixed by least squares.

    Args:
        reference: see `StainNormalizer`.
        max_value: see `StainNormalizer`.
        sparsity: the weight of the L1 penalty on concentrations.
    """


class ReinhardNormalized(DictionaryTransform):
    """Dictionary form of `ReinhardNormalize`."""

    def __init__(
        self,
        keys: KeysCollection,
        reference: Reference | None = None,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, ReinhardNormalize(reference, max_value), allow_missing_keys)


class MacenkoNormalized(DictionaryTransform):
    """Dictionary form of `MacenkoNormalize`."""

    def __init__(
        self,
        keys: KeysCollection,
        reference: Reference | None = None,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, MacenkoNormalize(reference, max_value), allow_missing_keys)


class VahadaneNormalized(DictionaryTransform):
    """Dictionary form of `VahadaneNormalize`."""

    def __init__(
        self,
        keys: KeysCollection,
        reference: Reference | None = None,
        max_value: float | None = None,
        sparsity: float = 0.1,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, VahadaneNormalize(reference, max_value, sparsity), allow_missing_keys)
