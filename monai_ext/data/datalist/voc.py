"""Read the Pascal VOC layout, which CVAT and labelme export too."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.readers.images import read_picture
from monai_ext.data.readers.tables import read_list_text

IMAGE_DIRECTORY, MASK_DIRECTORY = "JPEGImages", "SegmentationClass"
BORDER_VALUE = 255
VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_OFFICIAL_STEM = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")
_SAMPLED_MASK_COUNT = 20


def read_voc_layouts(paths: Sequence[Path], needs_labels: bool) -> tuple[list[dict], dict[Path, str], list[Path]]:
    """Return the cases of the VOC directories among `paths`, the reason for each skipped file, and the other paths."""
    directories: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        if path.parent.name.startswith((IMAGE_DIRECTORY, "Segmentation")):
            directories[path.parent][path.stem] = path
    cases: list[dict] = []
    skipped: dict[Path, str] = {}
    used_directories = set()
    for image_directory in [directory for directory in directories if directory.name == IMAGE_DIRECTORY]:
        root = image_directory.parent
        siblings = [directory for directory in directories if directory.parent == root]
        mask_directories = [root / name for name in (MASK_DIRECTORY, f"{MASK_DIRECTORY}PNG") if root / name in siblings]
        if not mask_directories:
            continue
        used_directories.update(siblings)
        images, masks = directories[image_directory], directories[mask_directories[0]]
        for directory in set(siblings) - {image_directory, mask_directories[0]}:
            skipped |= dict.fromkeys(directories[directory].values(), f"the masks are in {mask_directories[0].name}")
        skipped |= {path: "has no matching image" for stem, path in masks.items() if stem not in images}
        if not needs_labels:
            cases += [{"image": path} for path in images.values()]
            continue
        skipped |= {path: "has no label" for stem, path in images.items() if stem not in masks}
        splits, schema = _read_splits(root), _describe_labels(root, list(masks.values()))
        cases += [
            {"image": path, "label": masks[stem], "label_schema": schema} | splits.get(stem, {})
            for stem, path in images.items()
            if stem in masks
        ]
    return cases, dict(sorted(skipped.items())), [path for path in paths if path.parent not in used_directories]


def _read_splits(root: Path) -> dict[str, dict[str, str]]:
    files = {split: root / "ImageSets" / "Segmentation" / f"{split}.txt" for split in ("train", "val", "test")}
    return {
        line.strip(): {"split": split}
        for split, path in files.items()
        if path.is_file()
        for line in read_list_text(path).splitlines()
    }


def _describe_labels(root: Path, masks: Sequence[Path]) -> dict[str, Any]:
    names: Sequence[str] = ()
    if (names_file := root / "class_names.txt").is_file():  # labelme
        names = [line.strip() for line in read_list_text(names_file).splitlines() if line.strip()]
    elif all(_OFFICIAL_STEM.fullmatch(mask.stem) for mask in masks):
        names = VOC_CLASSES
    return {
        "labels": {name: value for value, name in enumerate(names)},
        "ignore": BORDER_VALUE if any(map(_has_class_indices, masks[:_SAMPLED_MASK_COUNT])) else None,
        "regions_class_order": None,
        "channel_names": [],
    }


def _has_class_indices(mask: Path) -> bool:
    """Return False for a color mask, and for a binary mask, whose 255 is the object and not a border."""
    values = read_picture(mask, palette_indices=True)
    indices = np.setdiff1d(values, (0, BORDER_VALUE))
    return len(values) == 1 and indices.size > 0 and indices.max() < BORDER_VALUE // 2
