"""Read the HDF5 files of patch features that ``monai-ext embed``, CLAM and TRIDENT write."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension

__all__ = ["SlideFeatures", "read_slide_features"]

FEATURE_EXTENSIONS = (".h5", ".hdf5")
FORMAT_VERSION = 1
MAX_VALUE_COUNT = 2**30
MPP_AT_1X = 10  # the convention that 20x is 0.5 µm per pixel
PROVENANCE_KEYS = ("encoder", "fingerprint", "feature_count", "mpp", "patch_size", "min_tissue", "spec")
MPP_TOLERANCE = 0.05


@dataclass(frozen=True)
class SlideFeatures:
    """The features of one slide's patches.

    Attributes:
        features: (N, feature_count) float32.
        coords: (N, 2), the level-0 (x, y) of each patch's top left corner, or None if the file has none.
        provenance: the ``encoder`` name, its ``fingerprint`` and ``spec``, ``feature_count``, ``mpp``, ``patch_size``
            and ``min_tissue``. A value that the file does not state is None.
        footprint: the side of a patch in level-0 pixels.
        slide_shape: (height, width) of level 0, or None.
        thumbnail: (3, H, W) uint8 of the whole slide, or None.
    """

    features: np.ndarray
    coords: np.ndarray | None
    provenance: Mapping[str, Any]
    footprint: float
    slide_shape: tuple[int, int] | None = None
    thumbnail: np.ndarray | None = None


def is_feature_file(path: StrPath) -> bool:
    """Return whether `path` has the extension of an HDF5 file."""
    return split_extension(path)[1] in FEATURE_EXTENSIONS


def read_slide_features(path: StrPath, with_thumbnail: bool = True) -> SlideFeatures:
    """Read the feature file `path`, which has the datasets ``features`` and, optionally, ``coords``."""
    import imagecodecs

    with open_feature_file(path) as file:
        provenance = _parse_provenance(file)
        features = np.asarray(file["features"], np.float32).reshape(-1, provenance["feature_count"])
        if not np.isfinite(features).all():
            raise InputError(f"{path}: 'features' contains NaN or infinite values")
        if "coords" not in file:
            return SlideFeatures(features, None, provenance, 0)
        if file["coords"].shape[-2:] != (len(features), 2) or file["coords"].size != 2 * len(features):
            raise InputError(f"{path}: 'coords' must have the shape ({len(features)}, 2), got {file['coords'].shape}")
        coords, attributes = np.asarray(file["coords"], np.int64).reshape(-1, 2), file["coords"].attrs
        footprint = float(attributes.get("patch_size_level0") or _estimate_footprint(coords))
        shape = tuple(int(attributes.get(f"level0_{side}", 0)) for side in ("height", "width"))
        thumbnail = None
        if with_thumbnail and provenance["fingerprint"] and "thumbnail" in file:
            thumbnail = np.moveaxis(imagecodecs.jpeg8_decode(file["thumbnail"][()].tobytes()), -1, 0)
    return SlideFeatures(
        features, coords, provenance, footprint, (shape[0], shape[1]) if all(shape) else None, thumbnail
    )


def read_provenance(path: StrPath) -> dict[str, Any]:
    """Return `SlideFeatures.provenance` of the feature file `path`, without reading its features."""
    with open_feature_file(path) as file:
        return _parse_provenance(file)


def describe_mismatch(actual: Mapping[str, Any], expected: Mapping[str, Any], trust_unstated: bool = False) -> str:
    """Return how the provenance `actual` differs from `expected`, or an empty string if they are equivalent.

    With `trust_unstated`, a value that only one of them states is not a difference.
    """
    # One model has several names, such as a Hub id and a local directory, so equal fingerprints are sufficient.
    is_same_encoder = actual["fingerprint"] is not None and actual["fingerprint"] == expected["fingerprint"]
    for key in (*(() if is_same_encoder else ("encoder", "fingerprint")), "feature_count", "mpp", "patch_size"):
        value, expected_value = actual[key], expected[key]
        if value is None or expected_value is None:
            is_equal = trust_unstated or value == expected_value
        elif key == "mpp":
            is_equal = math.isclose(value, expected_value, rel_tol=MPP_TOLERANCE)
        else:
            is_equal = value == expected_value
        if not is_equal:
            name = "the fingerprint of the encoder's weights and preprocessing" if key == "fingerprint" else key
            return f"{name} is {value or 'not stated'}, expected {expected_value or 'none'}"
    return ""


@contextmanager
def open_feature_file(path: StrPath) -> Iterator[Any]:
    """Open `path` as an ``h5py.File`` whose ``features`` has a valid shape. Any failure raises `InputError`."""
    with reading(path, "HDF5 features"):
        import h5py

        with h5py.File(path) as file:
            if "features" not in file:
                raise InputError(f"{path}: has no dataset 'features'; a file of patch coordinates is not sufficient")
            features = file["features"]
            if features.size == 0:
                raise InputError(f"{path}: has no patches, so the slide may have no tissue")
            if features.ndim < 2 or features.size != math.prod(features.shape[-2:]):
                raise InputError(f"{path}: 'features' must have the shape (patches, features), got {features.shape}")
            if features.size > MAX_VALUE_COUNT:
                raise InputError(f"{path}: 'features' has {features.size:,} values; the limit is {MAX_VALUE_COUNT:,}")
            yield file


def _parse_provenance(file: Any) -> dict[str, Any]:
    provenance: dict[str, Any] = dict.fromkeys(PROVENANCE_KEYS)
    if "monai_ext" in file.attrs:
        record = json.loads(file.attrs["monai_ext"])
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{file.filename}: was written by a newer monai_ext; upgrade the package")
        provenance |= {key: record[key] for key in PROVENANCE_KEYS}
        if "_target_" in repr(provenance):  # a run stores it in its config, where MONAI would call that
            raise InputError(f"{file.filename}: the attribute 'monai_ext' is corrupt")
    else:
        name, patching = file["features"].attrs.get("encoder", ""), file["coords"].attrs if "coords" in file else {}
        name = name.decode() if isinstance(name, bytes) else str(name)
        provenance["encoder"] = None if name in ("", "None") else name  # TRIDENT stores None as text
        if "target_magnification" in patching:  # CLAM's patch_size depends on the slide's resolution, TRIDENT's not
            provenance["mpp"] = MPP_AT_1X / float(patching["target_magnification"])
            provenance["patch_size"] = int(patching["patch_size"]) if "patch_size" in patching else None
    return provenance | {"feature_count": int(file["features"].shape[-1])}


def _estimate_footprint(coords: np.ndarray) -> float:
    """Return the most frequent distance between successive patches of a row or column, since CLAM stores no size."""
    steps = np.concatenate([np.diff(coords[np.lexsort(coords.T[::order])], axis=0) for order in (1, -1)])
    distances, counts = np.unique(np.abs(steps[(steps == 0).sum(1) == 1]).max(1), return_counts=True)
    return distances[counts.argmax()] if len(distances) else 256
