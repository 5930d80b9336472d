"""Split and list file names, and derive unique output names."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

__all__ = ["split_extension", "unique_stems", "visible_files"]

SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "lost+found", "$recycle.bin", "system volume information")


def split_extension(path: StrPath) -> tuple[str, str]:
    """Return the stem and the lower-case extension, with ``.nii.gz`` and the like counted as one extension."""
    # `Path.suffixes` is slower, and listing a directory calls this several times per file.
    stem, extension = os.path.splitext((path if isinstance(path, Path) else Path(path)).name)  # noqa: PTH122
    if extension.lower() == ".gz":
        stem, inner_extension = os.path.splitext(stem)  # noqa: PTH122
        extension = inner_extension + extension
    return stem, extension.lower()


def is_visible(name: str) -> bool:
    """Return False for hidden names, and for names that operating systems and archivers create."""
    return not name.startswith(".") and name.lower() not in SYSTEM_NAMES


def visible_files(folder: StrPath, deep: bool = True) -> Iterator[Path]:
    """Yield the visible files in the directory `folder` in sorted order, recursively if `deep`.

    A directory that is reachable through several symbolic links is visited once.
    """
    visited = set()
    for parent, subdirectories, names in os.walk(folder, onerror=_raise_listing_error, followlinks=True):
        real_path = os.path.realpath(parent)
        subdirectories[:] = [] if real_path in visited or not deep else sorted(filter(is_visible, subdirectories))
        if real_path not in visited:
            yield from (Path(parent, name) for name in sorted(filter(is_visible, names)))
        visited.add(real_path)


def _raise_listing_error(error: OSError) -> None:
    """Raise `error`, since `os.walk` would silently skip an unreadable directory and the patients in it."""
    raise InputError(f"{error.filename}: cannot be listed ({error.strerror})") from error


def unique_stems(paths: Sequence[StrPath]) -> list[str]:
    """Return a unique output stem per path. On a collision, parent directories, the extension or a number is added."""
    candidates = []
    for path in map(Path, paths):
        stem, extension = (path.name, "") if path.is_dir() else split_extension(path)
        parents = path.absolute().parts[1:-1]
        prefixed_stems = ["_".join([*parents[-depth:], stem]) for depth in (1, 2)]
        candidates.append([stem, *prefixed_stems, stem + extension.replace(".", "_")])
    # Case is ignored, as the file systems of macOS and Windows ignore it.
    counts = [Counter(name.casefold() for name in level) for level in zip(*candidates, strict=True)]
    stems, used_stems = [], {name for name, count in counts[0].items() if count == 1} if counts else set()
    for options in candidates:
        stem = options[0]
        if counts[0][stem.casefold()] > 1:
            unique = (name for name, count in zip(options, counts, strict=True) if count[name.casefold()] == 1)
            stem, number = next(unique, stem), 1
            while stem.casefold() in used_stems:
                number += 1
                stem = f"{options[0]}_{number}"
            used_stems.add(stem.casefold())
        stems.append(stem)
    return stems


def mirror_names(source_by_path: Mapping[Path, Path]) -> dict[Path, str]:
    """Return a unique output name for each path: its stem, after its directory relative to its source.

    A source is a directory, a data list or the path itself. The paths of a list are relative to their common parent.
    With several source directories, the name of each becomes the first component.

    >>> mirror_names(dict.fromkeys([Path("/data/tumor/a.png"), Path("/data/normal/a.png")], Path("list.csv"))).values()
    dict_values(['tumor/a', 'normal/a'])
    """
    paths_by_source: dict[Path, list[Path]] = {}
    for path, source in source_by_path.items():
        paths_by_source.setdefault(source, []).append(path)
    directories = [source for source, paths in paths_by_source.items() if source.is_dir() and paths != [source]]
    names = unique_stems([os.path.normpath(directory) for directory in directories]) if directories[1:] else [""]
    prefixes = dict(zip(directories, names, strict=False))
    groups: dict[str, list[tuple[Path, str]]] = {}
    for source, paths in paths_by_source.items():
        parents = [os.path.normpath(path.parent) for path in paths]
        root = os.path.commonpath([*parents, *[os.path.normpath(source)] * (source in prefixes)])
        for path, parent in zip(paths, parents, strict=True):
            parts = (prefixes.get(source, ""), *parent.removeprefix(root).split(os.sep))  # noqa: PTH206
            prefix = "".join(f"{part}/" for part in parts if part)
            groups.setdefault(prefix.casefold(), []).append((path, prefix))
    return {
        path: prefix + stem
        for group in groups.values()
        for (path, prefix), stem in zip(group, unique_stems([path for path, _ in group]), strict=True)
    }


def normalize_name(name: object) -> str:
    """Return a column or class name case-folded and without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()
