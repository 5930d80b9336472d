"""Feature files as CLAM and TRIDENT write them."""

import numpy as np
import pytest

h5py = pytest.importorskip("h5py")


def write_clam_file(path, features, step=512):
    """CLAM's feature files have no attributes, and list their patches by column."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = np.asarray(features, np.float32)
        file["coords"] = (np.column_stack(np.divmod(np.arange(len(features)), 4)) * step + 7).astype(np.int32)
    return path


def write_trident_file(path, features, encoder="uni_v1", magnification=20):
    footprint = 256 * 40 // magnification
    with h5py.File(write_clam_file(path, features, footprint), "a") as file:
        file["features"].attrs.update(name=path.stem, savetodir=str(path.parent), encoder=encoder)
        file["coords"].attrs.update(patch_size=256, patch_size_level0=footprint, overlap=0, name=path.stem)
        file["coords"].attrs.update(level0_magnification=40, target_magnification=magnification)
        file["coords"].attrs.update(level0_width=8192, level0_height=4096)
    return path
