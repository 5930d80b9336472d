"""Determine the encoding of the arrays in an ``.ibd`` by validating the XML against the binary data."""

import mmap
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_ext.data.readers.spectra.imzml_index import ABSENT, INTENSITY_ARRAY, MZ_ARRAY, ImzMLIndex
from monai_ext.utils.errors import InputError

MAX_POINTS = 2**24
UUID_BYTES = 16
NUMBER_TYPES = {
    "MS:1000520": "<f2",
    "MS:1000521": "<f4",
    "MS:1000523": "<f8",
    "IMS:1100000": "<i1",
    "IMS:1100001": "<i2",
    "MS:1000519": "<i4",
    "MS:1000522": "<i8",
    "IMS:1000141": "<i4",
    "IMS:1000142": "<i8",
}
ZLIB, UNCOMPRESSED = "MS:1000574", "MS:1000576"
# Accession prefixes of MS-Numpress, truncation, xz, lz4 and zstd.
OTHER_COMPRESSIONS = (
    *(f"MS:100{number}" for number in (2312, 2313, 2314, 2746, 2747, 2748, 3088, 3089, 3090, *range(3780, 3786))),
    "IMS:10050",
)
PROBED_ARRAYS = 8
OFFSET, LENGTH, BYTES = range(3)


@dataclass(frozen=True)
class Encoding:
    """The dtype of an array, and whether it is zlib-compressed."""

    dtype: np.dtype
    is_compressed: bool


def decompress_zlib(compressed: bytes, limit: int) -> bytes | None:
    """Decompress a complete zlib stream of up to `limit` bytes. Return None if it is invalid or longer."""
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(compressed, limit + 1)
    except zlib.error:
        return None
    return content if stream.eof and len(content) <= limit else None


class ArrayValidator:
    """Resolve the `encodings` of an index's ``formats`` and complete its ``extents``, or raise `InputError`.

    Header errors that the binary data resolves unambiguously are collected in `warnings`.
    """

    def __init__(self, index: ImzMLIndex, path: Path, ibd: Path, content: mmap.mmap) -> None:
        self.path, self.ibd, self.content = path, ibd, content
        self.warnings: list[str] = []
        extents = index.extents
        extents[extents[:, 1, LENGTH] == 0, 0, LENGTH] = 0  # an empty pixel may point at the shared m/z values
        extents[extents[..., LENGTH] == 0] = UUID_BYTES, 0, 0
        self._reject_spectra(
            extents[..., OFFSET] == ABSENT, "has no external offset, which imzML requires, unlike mzML"
        )
        self._unwrap_offsets(extents[..., OFFSET])
        self._reject_spectra(extents[..., OFFSET] < UUID_BYTES, "has an offset before the start of the data")
        self._reject_spectra(extents[..., LENGTH] > MAX_POINTS, f"exceeds the limit of {MAX_POINTS:,} points")
        self._reject_spectra((extents[..., 1:] < 0) & (extents[..., 1:] != ABSENT), "has a negative length")
        self._check_size(extents[..., OFFSET] + extents[..., BYTES].clip(0, 1))
        self._starts = np.append(np.unique(extents[..., OFFSET]), len(content))
        self.encodings = []
        for format_id, pair in enumerate(index.formats):
            selected = extents[index.format_ids == format_id]
            self.encodings.append(
                [
                    self._resolve_encoding(terms, selected[:, array_index], array_index)
                    for array_index, terms in enumerate(pair)
                ]
            )
            extents[index.format_ids == format_id] = selected
        self._check_size(extents[..., OFFSET] + extents[..., BYTES])
        self._reject_spectra(extents[..., LENGTH] > MAX_POINTS, f"exceeds the limit of {MAX_POINTS:,} points")

    def _reject_spectra(self, is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            raise InputError(f"{self.path}: spectrum {np.argwhere(is_invalid)[0, 0] + 1} {cause}")

    def _check_size(self, ends: np.ndarray) -> None:
        if ends.max() > len(self.content):
            raise InputError(
                f"{self.ibd}: file is truncated: expected {ends.max():,} bytes according to {self.path.name}, got "
                f"{len(self.content):,}"
            )

    def _unwrap_offsets(self, offsets: np.ndarray) -> None:
        """Correct offsets that a writer stored as signed 32-bit integers, which overflow at 2 GB."""
        if -(2**31) <= offsets.min() < 0 and offsets.max() < 2**31 < len(self.content):
            for column in offsets.T:
                is_used = column != UUID_BYTES
                column[is_used] = np.unwrap(np.append(0, column[is_used]), period=2**32)[1:]
            self.warnings.append("its offsets overflow 32 bits; they were unwrapped")

    def _resolve_encoding(self, terms: frozenset[str], extents: np.ndarray, array_index: int) -> Encoding:
        """Return the encoding of the arrays that share `terms`, and fill in their lengths in `extents`."""
        name = ("m/z", "intensity")[array_index]
        if unsupported := [term for term in terms if term.startswith(OTHER_COMPRESSIONS)]:
            raise InputError(
                f"{self.path}: its {name} arrays have the compression {unsupported[0]}; only zlib is supported"
            )
        if (MZ_ARRAY, INTENSITY_ARRAY)[array_index] not in terms:
            self.warnings.append(f"its {name} arrays have no array type term")
        declared = {np.dtype(NUMBER_TYPES[term]) for term in terms & NUMBER_TYPES.keys()}
        is_used = (extents[:, LENGTH] != 0) & ((extents[:, BYTES] != 0) | (extents[:, LENGTH] > 0))
        extents[~is_used] = UUID_BYTES, 0, 0
        if not is_used.any():
            return Encoding(min(declared, default=np.dtype("<f4")), False)
        offsets, lengths, sizes = extents[is_used].T
        available = self._starts[np.searchsorted(self._starts[:-1], offsets, "right")] - offsets
        probed = np.unique(np.linspace(0, len(offsets) - 1, PROBED_ARRAYS).astype(int))
        spans = np.where(sizes > 0, sizes, available).clip(max=9 * MAX_POINTS)

        # A zlib stream ends with a checksum, so successful decompression proves compression.
        decompressed = {index: self._try_decompress(offsets[index], spans[index]) for index in probed}
        samples = {index: content for index, content in decompressed.items() if content}
        is_compressed = bool(samples)
        if terms & {ZLIB, UNCOMPRESSED} != {ZLIB if is_compressed else UNCOMPRESSED}:
            self.warnings.append(f"its {name} arrays are {'' if samples else 'not '}compressed, contrary to its header")
        if (lengths == ABSENT).any():
            if is_compressed or ZLIB in terms or len(declared) != 1 or (sizes <= 0).any():
                raise InputError(f"{self.path}: does not declare the length of its {name} arrays")
            lengths = np.where(lengths == ABSENT, sizes // min(declared).itemsize, lengths)
            self.warnings.append(f"does not declare the length of its {name} arrays; using their size in bytes")
        if is_compressed:
            item_sizes = {len(content) / lengths[index] for index, content in samples.items()}
        else:
            item_sizes = self._infer_item_sizes(declared, lengths, sizes, available, ZLIB in terms, name)
            samples = {
                index: self.content[offsets[index] : offsets[index] + int(max(item_sizes) * lengths[index])]
                for index in probed
            }
        dtype = self._infer_dtype(declared, item_sizes, b"".join(samples.values()), name)
        extents[is_used] = np.column_stack([offsets, lengths, spans if is_compressed else lengths * dtype.itemsize])
        return Encoding(dtype, is_compressed)

    def _try_decompress(self, offset: int, size: int) -> bytes | None:
        if int.from_bytes(self.content[offset : offset + 2]) % 31:  # a zlib header is a multiple of 31
            return None
        return decompress_zlib(self.content[offset : offset + size], 8 * MAX_POINTS)

    def _infer_item_sizes(
        self,
        declared: set,
        lengths: np.ndarray,
        sizes: np.ndarray,
        available: np.ndarray,
        declares_zlib: bool,
        name: str,
    ) -> set[float]:
        """Return the bytes per value. Two of the declared dtype, declared size and `available` bytes must agree.

        | Declared size | Result |
        |---|---|
        | matches the dtype, or else the available bytes | the declared size |
        | matches neither | the available bytes, if they match the dtype |
        | is absent | the dtype if unique, unless 32-bit values occupy 64 bits each; else the available bytes |

        Arrays that are declared compressed but do not decompress are accepted only if their size matches the dtype.
        """
        by_type = {float(dtype.itemsize) for dtype in declared}
        by_size = set(np.unique((sizes / lengths)[sizes > 0]).tolist())
        by_available = {float((available / lengths).min())}
        if len(by_size) == 1 and (by_size <= by_type or (by_size == by_available and not declares_zlib)):
            return by_size
        if declares_zlib:
            raise InputError(f"{self.ibd}: its {name} arrays are corrupt: zlib decompression failed")
        if not by_size and by_type == {4} and len(lengths) > 1 and (available == 8 * lengths).all():
            raise InputError(f"{self.path}: declares 32 bits for its {name} arrays, which occupy 64 bits per value")
        if not by_size:
            return by_type if len(by_type) == 1 else by_available
        if not by_available <= by_type:
            raise InputError(
                f"{self.path}: the sizes of its {name} arrays match neither their dtype nor {self.ibd.name}"
            )
        self.warnings.append(f"the declared sizes of its {name} arrays are incorrect")
        return by_available

    def _infer_dtype(self, declared: set[np.dtype], item_sizes: set[float], sample: bytes, name: str) -> np.dtype:
        candidates = {dtype for dtype in declared if {dtype.itemsize} == item_sizes}
        if len(candidates) != 1 and item_sizes in ({4}, {8}):
            # An integer reinterpreted as a float is far outside the range of measured values.
            dtype = np.dtype(f"<f{int(max(item_sizes))}")
            values = np.abs(np.frombuffer(sample, dtype, len(sample) // dtype.itemsize))
            candidates = {dtype} if values.any() and 1e-20 < np.median(values[values != 0]) < 1e20 else set()
        if len(candidates) != 1:
            raise InputError(f"{self.path}: the dtype of its {name} arrays is missing or does not match their size")
        if candidates != declared:
            declared_names = " and ".join(sorted(dtype.name for dtype in declared)) or "no dtype"
            self.warnings.append(f"declares {declared_names} for its {name} arrays, which are {min(candidates).name}")
        return min(candidates)
