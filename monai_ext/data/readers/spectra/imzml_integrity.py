"""Distinguish a wrong checksum in an imzML header from corrupt data in its ``.ibd``.

Tools that rewrite an ``.ibd`` often leave a stale checksum, so a mismatch alone proves nothing. Failed copies and disk
errors leave zeros or foreign bytes, which are detectable in the spectra.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

CHECKSUMS = {"IMS:1000090": "md5", "IMS:1000091": "sha1", "IMS:1000092": "sha256"}
MIN_ZERO_RUN, ZERO_RUN_FACTOR = 32, 4
MAX_MAGNITUDE, MAGNITUDE_FACTOR = 1e20, 1e6
PROBE_STRIDE, PROBES_PER_BLOCK = 64, 8  # a zero-filled 4 kB sector of float32 values contains a whole block


def compare_checksums(ibd_path: Path, declared: Mapping[str, str]) -> dict[str, bool]:
    """Return whether each of the `declared` digests, by algorithm, matches the file."""
    matches = {}
    for algorithm, expected in declared.items():
        with ibd_path.open("rb") as file:
            matches[algorithm] = hashlib.file_digest(file, algorithm).hexdigest() == expected.strip().lower()
    return matches


def may_be_corrupt(rows: np.ndarray) -> bool:
    """Return whether a strided sample of `rows` (spectra, points) has a block of zeros or an implausible value."""
    probes = rows[:, :: max(1, min(PROBE_STRIDE, rows.shape[1] // PROBES_PER_BLOCK))]
    if not probes.size:
        return False
    block = min(PROBES_PER_BLOCK, probes.shape[1])
    probes = np.abs(probes[:, : probes.shape[1] // block * block].astype(float)).reshape(-1, block)
    return not (probes.max() < MAX_MAGNITUDE and probes.any(1).all())


def find_corruption(spectra: Iterable[tuple[np.ndarray, np.ndarray]]) -> str | None:
    """Describe the first spectrum that contains zero-filled or foreign bytes, or return None."""
    with np.errstate(all="ignore"):  # foreign bytes include signaling NaNs
        rows = [(*_summarize_array(mz), *_summarize_array(intensities)) for mz, intensities in spectra]
    _, mz_zeros, mz_magnitudes, mz_minima, lengths, zero_runs, magnitudes, minima = np.array(rows).T
    has_signal = magnitudes > 0
    typical_run, typical_magnitude = (
        np.median(values[has_signal]) if has_signal.any() else 0 for values in (zero_runs, magnitudes)
    )
    symptoms = {
        "invalid m/z values": (mz_zeros > 1) | ~(mz_magnitudes < 1e8) | (mz_minima < -1e3),
        "only zeros": (lengths > 0) & (magnitudes == 0),
        "a zero-filled range": zero_runs >= MIN_ZERO_RUN + ZERO_RUN_FACTOR * typical_run,
        "implausible intensities": ~(magnitudes <= min(MAX_MAGNITUDE, MAGNITUDE_FACTOR * typical_magnitude))
        | ((minima < -typical_magnitude) & (np.median(minima) >= 0)),
    }
    for symptom, is_affected in symptoms.items():
        if is_affected.any():
            return f"{is_affected.sum()} spectra, such as spectrum {is_affected.argmax() + 1}, have {symptom}"
    return None


def _summarize_array(values: np.ndarray) -> tuple[float, float, float, float]:
    """Return the length, the longest run of zeros, the largest magnitude and the minimum. NaN is a missing value."""
    values = values.astype(float)
    longest_run = np.diff(np.flatnonzero(values), prepend=-1, append=len(values)).max() - 1
    return len(values), longest_run, np.fmax.reduce(np.abs(values), initial=0), np.fmin.reduce(values, initial=0)
