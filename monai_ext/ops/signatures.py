"""Locality-sensitive hashes of images, meshes, spectra and features, which survive a conversion of the file.

A signature is the signs of random projections (SimHash) of a case's fine detail. A converted copy differs in a few
bits and an unrelated case in about half. Signatures are stored in runs, so their definition must not change.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache

import numpy as np
from scipy import ndimage

BIT_COUNT = 256
GRID_SIDES = {2: 64, 3: 32}
BITS_PER_ORIENTATION = {2: 32, 3: 8}
HISTOGRAM_BINS = 300
PEAK_COUNT = 256
MIN_FEATURE_COUNT = 64  # with fewer, unrelated cases could match
MIN_DETAIL_FRACTION = 0.1
MAX_FIRST_WORD_DISTANCE = 20  # excludes 99.8% of unrelated signatures after 64 bits
CHUNK_VALUES = 2**22


def compute_image_signature(values: np.ndarray) -> str | None:
    """Return the signature of a channel-first image or volume, or None if it has too little detail.

    It is invariant to the order of the channels and to a linear scaling of the intensities. It has bits for each flip
    and transposition of the image, so those only permute it.
    """
    values = values.reshape(len(values), *(length for length in values.shape[1:] if length > 1))
    if (side := GRID_SIDES.get(values.ndim - 1)) is None or values.size < MIN_FEATURE_COUNT:
        return None
    grid = _pool_to_grid(values, side)
    detail = grid - ndimage.uniform_filter(grid, 3, mode="nearest")
    orientations = np.stack([view.ravel() for view in _iterate_orientations(_clip_outliers(detail).astype(np.float32))])
    orientations -= orientations.mean(0)  # the symmetric part, such as a skull's outline, is similar in all patients
    if np.count_nonzero(np.abs(orientations[0]) > 1e-5 * np.abs(grid).max()) < MIN_DETAIL_FRACTION * grid.size:
        return None
    return _pack_signs(orientations @ _create_projection(grid.size, BITS_PER_ORIENTATION[grid.ndim]))


def compute_point_signature(points: np.ndarray) -> str | None:
    """Return the signature of distinct `points` (N, 3), invariant to their order, position, rotation and unit."""
    radii = np.linalg.norm(points - points.mean(0), axis=1)
    if not radii.any():
        return None
    counts = np.histogram(radii, HISTOGRAM_BINS, (0, 2 * radii.mean()))[0].astype(float)
    return _project_features(_clip_outliers(counts - ndimage.uniform_filter1d(counts, 3)))


def compute_spectra_signature(spectra: Iterable[np.ndarray]) -> str | None:
    """Return the signature of the intensities of `spectra`, invariant to their order, scale and zeros."""
    features = np.zeros(PEAK_COUNT)
    for intensities in spectra:
        peaks = np.sort(intensities[np.isfinite(intensities) & (intensities > 0)])[::-1][:PEAK_COUNT].astype(float)
        # Spectra of one tissue are similar, so the phase changes within 1% of a ratio. Five digits still preserve it.
        features[: len(peaks)] += np.sin(1000 * np.log(peaks / peaks[:1]))
    return _project_features(features)


def compute_feature_signature(features: np.ndarray) -> str | None:
    """Return the signature of a slide's patch `features` (N, C), invariant to their precision."""
    rows = features[:BIT_COUNT].astype(np.float32)
    columns = (rows - rows.mean(0))[:, np.arange(BIT_COUNT) % rows.shape[1]]
    # Each bit has its own weights, since the columns are correlated.
    values = (columns * _create_projection(len(rows), BIT_COUNT)).sum(0)
    return _pack_signs(values) if np.count_nonzero(values) >= BIT_COUNT // 2 else None


def find_similar_signatures(
    queries: Sequence[str], references: Sequence[str], max_distance: int, dimension_count: int = 0
) -> Iterator[np.ndarray]:
    """Yield, for each of `queries`, the indices of the `references` that differ in at most `max_distance` bits.

    For signatures of images, `dimension_count` is 2 or 3, and the closest orientation counts.
    """
    reference_words = np.frombuffer(bytes.fromhex("".join(references)), np.uint64).reshape(len(references), -1)
    first_words, permutations = reference_words[:, 0].copy(), _compute_permutations(dimension_count)
    for query in queries:
        blocks = np.frombuffer(bytes.fromhex(query), np.uint8).reshape(len(permutations), -1)
        words = blocks[permutations].reshape(len(permutations), -1).view(np.uint64)
        rows, indices = np.nonzero(np.bitwise_count(first_words ^ words[:, :1]) <= MAX_FIRST_WORD_DISTANCE)
        yield np.unique(indices[np.bitwise_count(reference_words[indices] ^ words[rows]).sum(1) <= max_distance])


def _pool_to_grid(values: np.ndarray, side: int) -> np.ndarray:
    """Average `values` over its channels and over `side` cells per axis, in chunks that bound the memory."""
    axes = sorted(range(1, values.ndim), key=lambda axis: -abs(values.strides[axis]))
    values = values.transpose(0, *axes)
    first_weights, *other_weights = (_compute_area_weights(length, side) for length in values.shape[1:])
    step, rows = max(1, CHUNK_VALUES // values[:, 0].size), []
    for start in range(0, values.shape[1], step):
        chunk = values[:, start : start + step].sum(0, dtype=np.float32)
        chunk[~np.isfinite(chunk)] = 0
        for weights in reversed(other_weights):
            chunk = np.moveaxis(chunk @ weights, -1, 1)
        rows.append(chunk)
    return np.tensordot(first_weights, np.concatenate(rows), (0, 0)).astype(float)


@lru_cache(maxsize=32)
def _compute_area_weights(length: int, side: int) -> np.ndarray:
    """Return (`length`, `side`): the fraction of each cell that each pixel covers."""
    covered_fractions = np.clip(np.linspace(0, side, length + 1)[:, None] - np.arange(side), 0, 1)
    return np.diff(covered_fractions, axis=0).astype(np.float32)


def _iterate_orientations(grid: np.ndarray) -> Iterator[np.ndarray]:
    for axes in itertools.permutations(range(grid.ndim)):
        for steps in itertools.product((1, -1), repeat=grid.ndim):
            yield grid.transpose(axes)[tuple(slice(None, None, step) for step in steps)]


@cache
def _compute_permutations(dimension_count: int) -> np.ndarray:
    """Return [i, j]: the index of the orientation that results from applying orientation i and then j."""
    corners = np.arange(2**dimension_count).reshape((2,) * dimension_count)
    views = [np.asarray(view) for view in _iterate_orientations(corners)]
    index_by_bytes = {view.tobytes(): index for index, view in enumerate(views)}
    return np.array([[index_by_bytes[result.tobytes()] for result in _iterate_orientations(view)] for view in views])


def _clip_outliers(detail: np.ndarray) -> np.ndarray:
    """Limit the weight of strong edges, such as a field of view or a body outline, which many patients share."""
    limit = np.abs(detail).mean()
    return detail.clip(-limit, limit)


def _project_features(features: np.ndarray) -> str | None:
    magnitudes = np.abs(features)
    if np.count_nonzero(magnitudes > 0.02 * magnitudes.max()) < MIN_FEATURE_COUNT:
        return None
    return _pack_signs(features @ _create_projection(len(features), BIT_COUNT))


def _pack_signs(values: np.ndarray) -> str:
    return np.packbits(values > 0).tobytes().hex()


@cache
def _create_projection(feature_count: int, bit_count: int) -> np.ndarray:
    """Return a fixed random matrix. NumPy's generators may change between versions, whereas SHAKE cannot."""
    random_bytes = np.frombuffer(hashlib.shake_128(b"monai_ext").digest(feature_count * bit_count), np.uint8)
    return random_bytes.reshape(feature_count, bit_count) - np.float32(127.5)
