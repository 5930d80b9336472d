"""Open an imzML or text file of spectra, and inspect its m/z values."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.readers.spectra.imzml import UNPAIRED, ImzML, find_ibd
from monai_ext.data.readers.spectra.text import TextSpectrum
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension

__all__ = ["open_spectra"]

IMZML_EXTENSION = ".imzml"
TEXT_EXTENSIONS = tuple(
    extension + compression for extension in (".csv", ".tsv", ".txt") for compression in ("", ".gz")
)
MAX_SMALL_FILE_BYTES = 2**19
SAMPLED_SPECTRA = 32
MIN_POINTS_FOR_DETECTION = 32

Source = ImzML | TextSpectrum


def is_imzml(path: StrPath) -> bool:
    """Return whether `path` has the imzML extension."""
    return split_extension(path)[1] == IMZML_EXTENSION


def open_spectra(path: StrPath) -> Source:
    """Open an `ImzML` or a `TextSpectrum`, by extension. Recently opened files are cached until they are modified."""
    path, extension = Path(path), split_extension(path)[1]
    if extension not in (IMZML_EXTENSION, *TEXT_EXTENSIONS):
        advice = (
            "pass the .imzML file instead" if extension == ".ibd" else "expected .imzML, or a CSV of m/z and intensity"
        )
        raise InputError(f"{path}: unsupported file type for spectra; {advice}")
    with reading(path, "spectra"):
        file_stats = [path.stat(), *([find_ibd(path).stat()] if is_imzml(path) else [])]
    is_small = not is_imzml(path) and file_stats[0].st_size <= MAX_SMALL_FILE_BYTES
    return (_open_small_file if is_small else _open_large_file)(
        path.absolute(), tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in file_stats)
    )


def _open_uncached(path: Path, _file_version: tuple) -> Source:
    if not is_imzml(path):
        return TextSpectrum(path)
    source = ImzML(path)
    if len(source.unpaired):
        raise InputError(f"{path}: {len(source.unpaired)} spectra {UNPAIRED}")
    return source


# Training opens each file several times, and parsing text would dominate its run time.
_open_large_file, _open_small_file = lru_cache(maxsize=32)(_open_uncached), lru_cache(maxsize=512)(_open_uncached)


def sample_indices(count: int, limit: int) -> np.ndarray:
    """Return up to `limit` evenly spaced indices in ``range(count)``."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)


def iterate_mz(source: Source, limit: int | None = None) -> Iterator[np.ndarray]:
    """Yield the sorted m/z array of each non-empty spectrum, or of `limit` evenly spaced spectra.

    The shared array of a continuous file is yielded once.
    """
    for index in sample_indices(len(source), 1 if source.is_continuous else limit or len(source)):
        mz = source.spectrum(index)[0].astype(float)
        if not np.isfinite(mz).all():
            raise InputError(f"{source.path}: spectrum {index + 1} has m/z values that are NaN or infinite")
        if len(mz):
            yield np.sort(mz, kind="stable")  # fast on already sorted input


def sample_mz(source: Source) -> list[np.ndarray]:
    """Return a non-empty sample of `iterate_mz`, even if most of the file's pixels are empty."""
    if not (arrays := list(iterate_mz(source, SAMPLED_SPECTRA)) or list(islice(iterate_mz(source), SAMPLED_SPECTRA))):
        raise InputError(f"{source.path}: all its spectra are empty")
    return arrays


def is_profile(mz: np.ndarray, says_centroid: bool | None = None) -> bool:
    """Return whether the sorted `mz` values have the smoothly varying spacing of a profile, unlike a peak list.

    Headers often misreport this, so `says_centroid` is used only if there are too few values for detection.
    """
    steps = np.diff(mz)
    if len(mz) < MIN_POINTS_FOR_DETECTION and (says_centroid or len(mz) < 3):
        return False
    if np.mean(np.abs(np.diff(steps)) < 0.1 * steps[1:]) > 0.5:
        return True
    coarse_steps = np.diff(mz[::16])  # rounded values, as spreadsheets save them, are regular only over many steps
    return len(coarse_steps) >= MIN_POINTS_FOR_DETECTION and bool(
        np.mean(np.abs(np.diff(coarse_steps)) < 0.07 * coarse_steps[1:]) > 0.9
    )


def summarize_mz(source: Source) -> dict[str, Any]:
    """Return whether the file's spectra are in ``profile`` mode, their m/z ``range`` and their ``polarity``."""
    arrays = sample_mz(source)
    profile = is_profile(max(arrays, key=len), source.says_centroid)
    mz_range = float(min(mz[0] for mz in arrays)), float(max(mz[-1] for mz in arrays))
    return {"profile": profile, "range": mz_range, "polarity": source.polarity}
