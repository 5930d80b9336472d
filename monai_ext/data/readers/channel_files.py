"""Images with one file per channel: nnU-Net's ``X_0000`` and ``X_0001``, or BraTS's ``X_t1`` and ``X_flair``."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from monai_ext.data.readers.file_types import VOLUME_EXTENSIONS
from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import normalize_name, split_extension, visible_files

FIRST_CHANNEL_SUFFIX = "_0000"
# The spellings of each sequence, in channel order. The first four are in the order of nnU-Net's BraTS conversion.
SEQUENCE_SPELLINGS = {
    "T1": ("t1", "t1n", "t1w"),
    "T1ce": ("t1ce", "t1c", "t1gd"),
    "T2": ("t2", "t2w"),
    "FLAIR": ("flair", "t2f", "t2flair"),
    "PD": ("pd",),
    "DWI": ("dwi", "hbv"),
    "ADC": ("adc",),
    "CT": ("ct",),
    "PET": ("pet", "suv"),
}
_SEQUENCES = {spelling: name for name, spellings in SEQUENCE_SPELLINGS.items() for spelling in spellings}
_SEQUENCE_SUFFIX = re.compile(rf"(?i)(?:(.*?)[ _.-]+)?({'|'.join(_SEQUENCES)})")


def split_sequence_name(path: Path) -> tuple[str, str | None]:
    """Return the stem of `path` without its sequence suffix, and the sequence, which is None if it names none."""
    stem, extension = split_extension(path)
    match = _SEQUENCE_SUFFIX.fullmatch(stem) if extension in VOLUME_EXTENSIONS else None
    return (match[1] or "", _SEQUENCES[match[2].lower()]) if match else (stem, None)


def group_sequence_files(paths: Iterable[Path]) -> list[list[Path]]:
    """Group the volumes whose paths differ only in the sequence, in channel order. Other files are omitted."""
    groups: dict[tuple[Path, str], dict[Path, int]] = defaultdict(dict)
    for path in paths:
        prefix, sequence = split_sequence_name(path)
        if sequence:
            groups[path.parent, prefix][path] = list(SEQUENCE_SPELLINGS).index(sequence)
    return [sorted(group, key=group.__getitem__) for group in groups.values() if len({*group.values()}) == len(group)]


def list_channel_files(path: Path) -> list[Path]:
    """List `path` and the files numbered consecutively after it. Their names do not prove that they are channels."""
    stem = split_extension(path)[0]
    if not stem.endswith(FIRST_CHANNEL_SUFFIX):
        return [path]
    prefix, file_suffix = stem.removesuffix(FIRST_CHANNEL_SUFFIX), path.name.removeprefix(stem)
    names = (f"{prefix}_{number:04}{file_suffix}" for number in itertools.count(1))
    return [path, *itertools.takewhile(Path.is_file, map(path.with_name, names))]


def describe_channel_files(paths: Sequence[Path]) -> dict[str, Any]:
    """Return the entries of a case whose channels are the files `paths`."""
    return {"image": paths[0]} | ({"channel_paths": list(paths), "channel_files": len(paths)} if paths[1:] else {})


def group_channel_files_by_mask(cases: Sequence[dict]) -> list[dict]:
    """Merge numbered channel files that share one mask ``X`` into the first file's case."""
    labeled_cases = [case for case in cases if "image" in case and "label" in case]
    labeled_images, secondary_files = {case["image"] for case in labeled_cases}, set()
    for case in labeled_cases:
        stem = split_extension(case["image"])[0]
        if not stem.endswith(FIRST_CHANNEL_SUFFIX) or "channel_paths" in case:
            continue
        mask_name = case["label"].name if isinstance(case["label"], Path) else str(case["label"])
        if stem.removesuffix(FIRST_CHANNEL_SUFFIX) in mask_name and stem not in mask_name:
            files = list_channel_files(case["image"])
            if labeled_images.isdisjoint(files[1:]):
                case |= describe_channel_files(files)
                secondary_files.update(files[1:])
    return [case for case in cases if case.get("image") not in secondary_files]


def group_channel_files_by_count(cases: Sequence[dict], count: int) -> list[dict]:
    """Merge the cases that are the channel files of one image, for a model that was trained on `count` files."""
    if count <= 1:
        return list(cases)

    @cache
    def index_directory(directory: Path) -> dict[Path, list[Path]]:
        groups = group_sequence_files(visible_files(directory, deep=False)) if directory.is_dir() else []
        return {path: group for group in groups for path in group}

    merged_cases: dict[Path, dict] = {}
    secondary_files: set[Path] = set()
    for case in cases:
        files = case.get("channel_paths") or list_channel_files(case["image"])
        if len(files) != count and "channel_paths" not in case:
            files = index_directory(case["image"].parent).get(case["image"], [case["image"]])
        merged_cases.setdefault(files[0], case | describe_channel_files(files))
        secondary_files.update(files[1:])
    return [case for image, case in merged_cases.items() if image not in secondary_files or "channel_paths" in case]


def get_channel_names(case: Mapping[str, Any]) -> list[str] | None:
    """Return the names of the channel files of `case`, or None if it has one file. Unnamed channels are numbered."""
    if not (paths := case.get("channel_paths")):
        return None
    names = case.get("label_schema", {}).get("channel_names") or [split_sequence_name(path)[1] for path in paths]
    return list(names) if all(names) and len(names) == len(paths) else [f"{index:04}" for index in range(len(paths))]


def choose_channel_names(cases: Sequence[dict]) -> list[str] | None:
    """Return the channel names that a model of `cases` records, after checking that every case has these channels."""
    names = next(filter(None, map(get_channel_names, cases)), None)
    for case in cases:
        select_channel_files(case, names)
    return names


def select_channel_files(case: Mapping[str, Any], channel_names: Sequence[str] | None) -> list[Path]:
    """Return the files of `case` in the order of a model's `channel_names`. Unnamed files keep their order."""
    paths = case.get("channel_paths") or [case["image"]]
    actual, expected = (
        [_SEQUENCES.get(normalize_name(name), normalize_name(name)) for name in names or ()]
        for names in (get_channel_names(case), channel_names)
    )
    if not expected or not actual or actual == expected or actual[0].isdigit():
        return paths
    if len(set(expected)) == len(expected) and set(expected) <= set(actual):
        return [paths[actual.index(name)] for name in expected]
    if len(actual) == len(expected) and split_sequence_name(paths[0])[1] is None and not {*actual} & {*expected}:
        return paths  # numbered files whose dataset.json spells every channel differently
    raise InputError(
        f"{paths[0]}: has the channels {', '.join(actual)}, but the model requires {', '.join(channel_names or ())}. "
        "If they are the same, name the files X_0000, X_0001 and so on in the model's order"
    )
