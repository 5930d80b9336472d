"""Write patch features to HDF5, with the datasets and attributes that CLAM and TRIDENT read."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from monai_ext.data.datasets.patch_grid import PatchGrid
from monai_ext.data.readers.slide_features import FORMAT_VERSION, MPP_AT_1X
from monai_ext.utils.files import StrPath, atomic_write


def write_slide_features(
    path: StrPath, name: str, grid: PatchGrid, batches: Iterable[np.ndarray], record: Mapping[str, Any]
) -> None:
    """Write the features of the patches of `grid` atomically, one of `batches` at a time.

    Args:
        path: the HDF5 file.
        name: the slide's ID.
        grid: the patches, in the order of `batches`.
        batches: (B, feature_count) arrays.
        record: the provenance of the features, and the identity of the slide.
    """
    import h5py
    import imagecodecs

    name = name.encode(errors="backslashreplace").decode()
    with atomic_write(path) as temporary_path, temporary_path.open("wb+") as stream, h5py.File(stream, "w") as file:
        file.attrs["monai_ext"] = json.dumps({"format_version": FORMAT_VERSION, **record})
        file.create_dataset("coords", data=grid.coords).attrs.update(_describe_patching(grid) | {"name": name})
        thumbnail = imagecodecs.jpeg8_encode(np.ascontiguousarray(np.moveaxis(grid.thumbnail, 0, -1)), level=85)
        file.create_dataset("thumbnail", data=np.frombuffer(thumbnail, np.uint8))
        features, start = file.create_dataset("features", (len(grid.coords), record["feature_count"]), "f4"), 0
        features.attrs.update({"name": name, "encoder": record["encoder"]})
        for batch in batches:
            features[start : start + len(batch)] = batch
            start += len(batch)


def _describe_patching(grid: PatchGrid) -> dict[str, Any]:
    """CLAM reads ``patch_size`` pixels at ``patch_level``, and TRIDENT at ``target_magnification``.

    The two agree only if that is the level's magnification, so the attributes describe a patch before its resampling.
    """
    slide = grid.scaled.slide
    level = slide.level_for(grid.scaled.scale.min())
    shape, downsample = slide.levels[level]
    magnification = max(round(MPP_AT_1X / grid.scaled.base_mpp[1]), 1)
    target_magnification = magnification / downsample
    return {
        "patch_size": round(grid.footprint / downsample),
        "patch_level": level,
        "downsample": (downsample, downsample),
        "level_dim": shape[::-1],
        "downsampled_level_dim": shape[::-1],
        "patch_size_level0": round(grid.footprint),
        "level0_magnification": magnification,
        "target_magnification": int(target_magnification) if target_magnification % 1 == 0 else target_magnification,
        "overlap": 0,
        "level0_width": slide.shape[1],
        "level0_height": slide.shape[0],
    }
