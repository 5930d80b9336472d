"""Load a file of spectra as input for a model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import Transform

from monai_ext.data import InputError, LazySpectra, MassAxis, SpectrumReference, open_spectra
from monai_ext.data.datasets.spectra import UNLABELED, get_class_indices
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.spectra.signal import RowTransform
from monai_ext.utils.files import StrPath

__all__ = ["LoadSpectra", "LoadSpectrad"]


class LoadSpectra(Transform):
    """Load an imzML file or a single spectrum as `LazySpectra`. Raises `InputError` if it does not cover `axis`.

    Args:
        axis: a `MassAxis` or its arguments.
        steps: transforms of (spectra, bins), applied to each chunk when it is read.
        profile: whether the model was trained on profile spectra or on peak lists. The other type is rejected.
        reference: what the spectra are recalibrated to and compared with.
    """

    def __init__(
        self,
        axis: MassAxis | Mapping[str, Any],
        steps: Sequence[Callable] = (),
        profile: bool | None = None,
        reference: SpectrumReference | None = None,
    ) -> None:
        self.axis, self.steps, self.profile, self.reference = MassAxis.of(axis), steps, profile, reference

    def __call__(self, path: StrPath, indices: np.ndarray | None = None) -> LazySpectra:
        spectra = LazySpectra(open_spectra(path), self.axis, self.prepare, indices, self.reference)
        if self.profile is not None and spectra.profile != self.profile:
            spectrum_types = ["peak lists", "profile spectra"]
            actual, expected = spectrum_types[spectra.profile], spectrum_types[self.profile]
            raise InputError(f"{path}: contains {actual}, but the model was trained on {expected}")
        if len(spectra.source) == 1:
            spectra.read()
            if spectra.is_empty.all():
                raise InputError(f"{path}: has no signal in the model's m/z range")
        return spectra

    def prepare(self, spectra: torch.Tensor) -> torch.Tensor:
        """Apply `steps` to resampled `spectra`, which may be modified in place."""
        for step in self.steps:
            spectra = step.apply(spectra, overwrite=True) if isinstance(step, RowTransform) else step(spectra)
        return spectra


class LoadSpectrad(DictionaryTransform):
    """Dictionary form of `LoadSpectra`. It also stores the spectra's ``coordinates``.

    Args:
        labels: the model's classes, as spelled in the data. If given, the input is a case from `read_spectra_cases`,
            and ``label`` is set to the class index of each spectrum, or -1 if it is unlabeled.
        margin: also load the pixels within this distance of a labeled pixel, as spatial smoothing requires.
    """

    def __init__(
        self,
        keys: KeysCollection,
        axis: MassAxis | Mapping[str, Any],
        steps: Sequence[Callable] = (),
        profile: bool | None = None,
        labels: Sequence[str] | None = None,
        margin: float = 0.0,
        allow_missing_keys: bool = False,
        reference: SpectrumReference | None = None,
    ) -> None:
        super().__init__(keys, LoadSpectra(axis, steps, profile, reference), allow_missing_keys)
        self.labels, self.margin = labels, margin

    def __call__(self, data: Mapping[Any, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(data):
            if self.labels is None:
                item[key] = self.transform(data[key])
            else:
                classes = get_class_indices(data, self.labels)
                pixels, classes = data["pixels"][classes != UNLABELED], classes[classes != UNLABELED]
                loaded = (
                    _select_neighborhood(open_spectra(data[key]).coordinates, pixels, self.margin)
                    if self.margin
                    else pixels
                )
                item[key], item["label"] = self.transform(data[key], loaded), np.full(len(loaded), UNLABELED)
                item["label"][np.searchsorted(loaded, pixels)] = classes
            item["coordinates"] = item[key].coordinates
        return item


def _select_neighborhood(coordinates: np.ndarray, pixels: np.ndarray, margin: float) -> np.ndarray:
    """Return the ascending indices of all pixels within `margin` of one of `pixels` in the same section."""
    from scipy.spatial import KDTree

    positions = coordinates * [1, 1, margin + 1]
    selected = positions[pixels]
    candidates = np.flatnonzero(
        ((positions >= selected.min(0) - margin) & (positions <= selected.max(0) + margin)).all(1)
    )
    return candidates[KDTree(selected).query(positions[candidates], distance_upper_bound=margin + 0.5)[0] <= margin]
