"""A dataset of training volumes that are preprocessed once and then read patch by patch."""

import functools
import hashlib
import json
import math
import mmap
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Compose
from scipy import ndimage

from monai_ext.data.datalist.cases import map_cases
from monai_ext.data.planning.volume_fingerprint import inspect_volume_case
from monai_ext.data.readers.mask_values import count_values
from monai_ext.data.views.volumes import VolumeView, split_into_slabs
from monai_ext.ops.body_box import find_body_box
from monai_ext.ops.components import label_components
from monai_ext.utils.files import StrPath, atomic_write, write_text

__all__ = ["VolumeCacheDataset"]

FORMAT_VERSION = 1
LOCATIONS_PER_CLASS = 256
_KEYS = ("image", "label")


class VolumeCacheDataset(Dataset):
    """Cases in RAS order and at one spacing, cached on disk as memory-mapped arrays.

    The transform receives ``image`` and ``label`` as channel-first memory maps, their ``affine``, and ``locations``:
    sampled voxel indices of each class. Only its ``image`` and ``label`` outputs are returned.

    The cache key is a digest of the case's voxels, its grid and the preprocessing, so a changed file or setting creates
    a new entry. MONAI's ``PersistentDataset`` keys on the file name and loads whole volumes.

    Args:
        data: the cases, as `read_cases` returns them.
        load: reads and normalizes a case's ``image`` and ``label``. It must be deterministic and picklable.
        cache_dir: directory for the cache entries. Several runs may share it.
        transform: extracts a patch.
        spacing: see `VolumeView.working_size`.
        crop_to_body: omit the air around the body, unless a class extends into it.

    Attributes:
        weights: sampling weights for a `WeightedRandomSampler`: half uniform over cases, half uniform over classes.
        is_cropped: `crop_to_body` was requested, and no case has a class outside the body after preprocessing.
    """

    def __init__(
        self,
        data: Sequence[dict],
        load: Callable[[dict], dict],
        cache_dir: StrPath,
        transform: Callable | None = None,
        spacing: Sequence[Sequence[float]] | None = None,
        crop_to_body: bool = False,
    ) -> None:
        super().__init__(data, transform)
        self.crop_to_body = crop_to_body
        self.load, self.cache_dir, self.spacing = load, Path(str(cache_dir)).expanduser(), spacing
        self._entries = map_cases(self._load_or_create_entry, data, "Preparing")
        self.is_cropped = crop_to_body and all(entry["is_cropped"] for entry in self._entries)
        self.weights = np.ones(len(data)) / max(1, len(data))
        classes = {index for entry in self._entries for index in entry["locations"]}
        for index in classes:
            has_class = np.array([index in entry["locations"] for entry in self._entries])
            self.weights += has_class / has_class.sum() / len(classes)

    def remove(self) -> None:
        """Delete the cache entries of these cases, and `cache_dir` if it is then empty."""
        for entry in self._entries:
            for path in self.cache_dir.glob(f"{entry['name']}.*"):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.cache_dir.rmdir()

    def volume(self, index: int) -> dict[str, Any]:
        """Return the whole case at `index`, as the transform receives it."""
        entry = self._entries[index]
        return {key: _map_array(*entry["arrays"][key]) for key in _KEYS} | {
            "affine": np.array(entry["affine"]),
            "locations": entry["locations"],
        }

    def _transform(self, index: int) -> Any:
        item = self.transform(self.volume(index))
        return {key: torch.as_tensor(item[key]) for key in _KEYS}

    def _read_array_headers(self, name: str) -> dict[str, tuple]:
        """Read the arguments of `_map_array` once; parsing headers per patch takes a fifth of the loading time."""
        arrays = {key: np.load(self.cache_dir / f"{name}.{key}.npy", mmap_mode="r") for key in _KEYS}
        return {key: (array.filename, array.shape, array.dtype, array.offset) for key, array in arrays.items()}

    def _load_or_create_entry(self, case: dict) -> dict[str, Any]:
        content_digest = (case.get("facts") or inspect_volume_case(case))["digest"]
        transforms = Compose([self.load]).flatten().transforms
        settings = (FORMAT_VERSION, content_digest, transforms, self.spacing, self.crop_to_body)
        name = hashlib.sha256(pickle.dumps(settings)).hexdigest()[:32]
        record_path, entry = self.cache_dir / f"{name}.json", None
        with suppress(OSError, ValueError, EOFError):  # a missing or corrupt entry is rebuilt
            arrays = self._read_array_headers(name)
            entry = json.loads(record_path.read_text(encoding="utf-8"))
        if entry is None:
            entry = self._write_entry(self.load(case), name)
            write_text(record_path, json.dumps(entry))
            arrays = self._read_array_headers(name)
        locations = {int(index): np.array(voxels) for index, voxels in entry["locations"].items()}
        return entry | {"name": name, "locations": locations, "arrays": arrays}

    def _write_entry(self, item: dict, name: str) -> dict[str, Any]:
        image, label, view = item["image"], item["label"], VolumeView.of(item["image"])
        size, indices = view.working_size(self.spacing), torch.as_tensor(label).numpy()
        classes = torch.tensor([0, *map(int, count_values(indices))])
        label_dtype = np.uint8 if indices.dtype == np.uint8 else np.int16

        def resample_label(rows: slice) -> torch.Tensor:
            if size == view.size:
                return view.read(label, rows.start, rows.stop)
            # Resample one-hot channels, because nearest-neighbor interpolation gives jagged boundaries.
            fractions = view.resampled(label, size, rows, lambda slab: (slab == classes[:, None, None, None]).float())
            return classes[fractions.max(0, keepdim=True).indices]

        self.cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since it contains patient images
        values_per_row = max(len(classes), len(image)) * max(math.prod(size), math.prod(view.size)) / size[0]
        resample_image = functools.partial(view.resampled, image, size)
        arrays = {}
        for key, dtype, compute_rows in (("image", np.float16, resample_image), ("label", label_dtype, resample_label)):
            arrays[key] = np.empty((len(item[key]), *size), dtype)
            for rows in split_into_slabs(0, size[0], values_per_row):
                arrays[key][:, rows] = compute_rows(rows).numpy()
        affine, is_cropped = view.working_affine(size), False
        if self.crop_to_body:
            box = find_body_box(arrays["image"])
            is_cropped = bool(np.count_nonzero(arrays["label"][:, *box] > 0) == np.count_nonzero(arrays["label"] > 0))
            if is_cropped:
                arrays = {key: values[:, *box] for key, values in arrays.items()}
                affine[:, 3] = affine @ [*(bounds.start for bounds in box), 1]
        for key, values in arrays.items():
            with atomic_write(self.cache_dir / f"{name}.{key}.npy") as temporary_path:
                np.save(temporary_path, np.ascontiguousarray(values))
        locations = {index: voxels.tolist() for index, voxels in sample_class_locations(arrays["label"][0]).items()}
        return {
            "format_version": FORMAT_VERSION,
            "affine": affine.tolist(),
            "locations": locations,
            "is_cropped": is_cropped,
        }


def _map_array(path: Path, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
    with path.open("rb", buffering=0) as file:
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), offset)


def sample_class_locations(label: np.ndarray) -> dict[int, np.ndarray]:
    """Sample (N, 3) voxel indices of each class. A component's weight is the square root of its size."""
    locations = {}
    for index, box in enumerate(ndimage.find_objects(label), 1):
        if box is not None:
            components = label_components(label[box] == index)
            voxels = np.flatnonzero(components)
            component_ids = components.ravel()[voxels]
            cumulative_weights = np.cumsum(np.bincount(component_ids)[component_ids] ** -0.5)
            quantiles = (np.arange(LOCATIONS_PER_CLASS) + 0.5) / LOCATIONS_PER_CLASS
            sampled = voxels[np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])]
            box_origin = [bounds.start for bounds in box]
            locations[index] = np.transpose(np.unravel_index(sampled, components.shape)) + box_origin
    return locations
