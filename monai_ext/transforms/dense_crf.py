"""The dense CRF as a post-processing transform for pixels and voxels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type

from monai_ext.data import InputError
from monai_ext.networks import DenseCRF
from monai_ext.ops.crf.graph import convert_to_plain_tensor
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = ["ApplyDenseCRF", "ApplyDenseCRFd"]


@contextmanager
def convert_value_errors(source: str) -> Iterator[None]:
    """Re-raise the `ValueError` of an invalid `ops` argument as an `InputError` that starts with `source`."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{source}: {error}") from error


class ApplyDenseCRF(Transform):
    """Apply `DenseCRF`, which describes the arguments, to probabilities (K, *size) and an image (C, *size)."""

    def __init__(
        self,
        smoothness_weight: float = 1.0,
        smoothness_sigma: float | Sequence[float] = 1.0,
        appearance_weight: float = 3.0,
        appearance_sigma: float | Sequence[float] = 3.0,
        feature_sigma: float | Sequence[float] = 0.5,
        standardize: bool = True,
        iterations: int = 10,
        solver: str = "standard",
    ) -> None:
        kernels = (smoothness_weight, smoothness_sigma, appearance_weight, appearance_sigma, feature_sigma)
        with convert_value_errors("dense CRF"):
            self.layer = DenseCRF(*kernels, standardize, iterations, solver)

    def __call__(self, probabilities: NdarrayOrTensor, image: NdarrayOrTensor) -> NdarrayOrTensor:  # type: ignore[override]
        with convert_value_errors("dense CRF"):
            result = self.layer(convert_to_plain_tensor(probabilities)[None], convert_to_plain_tensor(image)[None])[0]
        return convert_to_dst_type(result, probabilities, dtype=result.dtype)[0]


class ApplyDenseCRFd(DictionaryTransform):
    """Dictionary form of `ApplyDenseCRF`; ``image_key`` holds the image."""

    def __init__(
        self,
        keys: KeysCollection,
        image_key: str = "image",
        smoothness_weight: float = 1.0,
        smoothness_sigma: float | Sequence[float] = 1.0,
        appearance_weight: float = 3.0,
        appearance_sigma: float | Sequence[float] = 3.0,
        feature_sigma: float | Sequence[float] = 0.5,
        standardize: bool = True,
        iterations: int = 10,
        solver: str = "standard",
        allow_missing_keys: bool = False,
    ) -> None:
        kernels = (smoothness_weight, smoothness_sigma, appearance_weight, appearance_sigma, feature_sigma)
        super().__init__(
            keys, ApplyDenseCRF(*kernels, standardize, iterations, solver), allow_missing_keys, [image_key]
        )
