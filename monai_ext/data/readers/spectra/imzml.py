"""Random access to the spectra of an imzML file.

This reader is about four times as fast as pyimzML's, and validates the header against the binary data.
"""

import logging
import math
import mmap
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from monai_ext.data.readers.spectra.imzml_arrays import LENGTH, OFFSET, UUID_BYTES, ArrayValidator, decompress_zlib
from monai_ext.data.readers.spectra.imzml_index import ABSENT, ImzMLIndex, read_index
from monai_ext.data.readers.spectra.imzml_integrity import CHECKSUMS, compare_checksums, find_corruption, may_be_corrupt
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath

__all__ = ["ImzML"]

logger = logging.getLogger(__name__)

MAX_CHECKSUM_BYTES = 64 * 2**20
MAX_MAPPED_BYTES, MAPPED_PER_READ = 128 * 2**20, 2**16
POLARITIES = {"MS:1000130": "positive", "MS:1000129": "negative"}
UUID, CENTROID, PROFILE = "IMS:1000080", "MS:1000127", "MS:1000128"
CONTINUOUS, PROCESSED = "IMS:1000030", "IMS:1000031"
PIXEL_COUNTS, PIXEL_SIZES, IMAGE_WIDTH = ("IMS:1000042", "IMS:1000043"), ("IMS:1000046", "IMS:1000047"), "IMS:1000044"
UNPAIRED = "have unequal numbers of m/z values and intensities, so the values cannot be paired"
MICROMETERS_PER_UNIT = {
    **dict.fromkeys(("UO:0000018", "nanometer"), 1e-3),
    **dict.fromkeys(("UO:0000017", "micrometer"), 1.0),
    **dict.fromkeys(("UO:0000016", "millimeter"), 1e3),
    **dict.fromkeys(("UO:0000015", "centimeter"), 1e4),
    **dict.fromkeys(("UO:0000008", "meter"), 1e6),
}


class ImzML:
    """An ``.imzML`` file and its ``.ibd``, which is memory-mapped and may therefore be larger than memory.

    Continuous and processed files of any dtype are supported, uncompressed or zlib-compressed. An ``.ibd`` that is
    missing, truncated, corrupt or has a different UUID raises `InputError`. A header error only logs a warning if the
    spectra can still be read unambiguously. The object can be pickled and shared with forked workers.

    Args:
        path: the ``.imzML`` file.
        checksum: whether to verify the header's checksum of the ``.ibd``. By default, a file up to 64 MB is verified
            when it is opened, and a larger one when `check_intact` finds a sign of corruption.

    Attributes:
        coordinates: (spectra, 3) integer x, y and z as stored, usually 1-based. z is 1 if the file has none.
        is_continuous: whether all spectra share one stored m/z array.
        says_centroid: whether the header declares centroid spectra, which may be incorrect; None if undeclared.
        polarity: ``positive``, ``negative``, or None if the header declares neither or both.
        pixel_size: the size in x and y in µm, or None.
        stated_size: the header's pixel counts in x and y, or None.
        unpaired: the indices of spectra whose two arrays differ in length. Such a file cannot be classified.
        flaws: the warnings that were logged for the file.
    """

    def __init__(self, path: StrPath, checksum: bool | None = None) -> None:
        self.path = Path(path)
        with reading(self.path, "imzML"):
            index = read_index(self.path)
        self.ibd_path = find_ibd(self.path)
        self._mmap: mmap.mmap | None = None
        self._mapped_bytes = 0
        self.flaws: list[str] = []
        with reading(self.ibd_path, "an .ibd file"):
            self._ibd_size = self.ibd_path.stat().st_size
        if self._ibd_size < UUID_BYTES:
            raise InputError(
                f"{self.ibd_path}: file is truncated: expected at least {UUID_BYTES} bytes, got {self._ibd_size}"
            )
        self._has_uuid = self._check_uuid(index.header.get(UUID, {}).get("value", ""))
        arrays = ArrayValidator(index, self.path, self.ibd_path, self._get_mmap())
        self.flaws += arrays.warnings
        self._extents, self._format_ids, self._encodings = index.extents, index.format_ids, arrays.encodings
        self.coordinates = self._validate_coordinates(index)
        self.unpaired = np.flatnonzero(self._extents[:, 0, LENGTH] != self._extents[:, 1, LENGTH])
        if len(self.unpaired):
            self.flaws.append(f"{len(self.unpaired)} spectra {UNPAIRED}; they are returned as stored")
        first = self._extents[0, 0]
        self.is_continuous = bool((self._extents[:, 0] == first).all() and first[LENGTH])
        self._shared_mz = self._copy_array(0, 0) if self.is_continuous else None
        self._read_header(index)
        self._unverified = {
            algorithm: index.header[accession].get("value", "")
            for accession, algorithm in CHECKSUMS.items()
            if accession in index.header and checksum is not False
        }
        if checksum or self._ibd_size <= MAX_CHECKSUM_BYTES:
            self.flaws += self._verify_checksums()
        self.flaws = list(dict.fromkeys(self.flaws))
        for warning in self.flaws:
            logger.warning("%s: %s.", self.path, warning)

    def __len__(self) -> int:
        return len(self.coordinates)

    def spectrum(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return copies of a pixel's m/z values and intensities, in the stored dtype and order."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self.path}: spectrum index {index} is out of range for {len(self)} spectra")
        return self._copy_array(index, 0) if self._shared_mz is None else self._shared_mz.copy(), self._copy_array(
            index, 1
        )

    __getitem__ = spectrum

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return map(self.spectrum, range(len(self)))

    def intensities(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the intensities of a continuous file's spectra at `indices`, as float32 (spectra, points)."""
        if self._shared_mz is None or len(self.unpaired):
            raise InputError(
                f"{self.path}: cannot stack the intensities, because the spectra have different m/z values"
            )
        rows, indices = np.empty((len(indices), len(self._shared_mz)), np.float32), np.asarray(indices, int)
        format_ids, (offsets, _, sizes) = self._format_ids[indices], self._extents[indices, 1].T
        is_uncompressed = len(set(format_ids.tolist())) == 1 and not self._encodings[format_ids[0]][1].is_compressed
        if is_uncompressed and (np.diff(offsets) == sizes[0]).all() and rows.nbytes < MAX_MAPPED_BYTES:
            rows[:] = self._view_array(indices[0], 1, len(rows)).reshape(rows.shape)
            return rows
        for row, index in zip(rows, indices, strict=True):
            row[:] = self._view_array(index, 1)
        return rows

    def check_intact(self, intensities: np.ndarray) -> None:
        """Verify a large file's checksum, once, if `intensities` (spectra, points) from it may be corrupt."""
        if self._unverified and may_be_corrupt(intensities):
            for warning in self._verify_checksums():
                self.flaws.append(warning)
                logger.warning("%s: %s.", self.path, warning)

    def close(self) -> None:
        """Release the memory map of the ``.ibd``. A subsequent read reopens it."""
        self._mmap = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mmap": None}

    def _get_mmap(self) -> mmap.mmap:
        if self._mmap is None:
            with reading(self.ibd_path, "an .ibd file"), self.ibd_path.open("rb") as file:
                self._mmap = mmap.mmap(file.fileno(), self._ibd_size, access=mmap.ACCESS_READ)
        return self._mmap

    def _copy_array(self, index: int, array_index: int) -> np.ndarray:
        return self._view_array(index, array_index).copy()

    def _view_array(self, index: int, array_index: int, count: int = 1) -> np.ndarray:
        """Return the m/z (`array_index` 0) or intensity (1) array, or `count` contiguous uncompressed arrays."""
        offset, length, size = self._extents[index, array_index].tolist()
        length, size = count * length, count * size
        encoding, content = self._encodings[self._format_ids[index]][array_index], self._get_mmap()
        if content.size() < offset + size:  # reading past the end of a mapped file raises SIGBUS
            raise InputError(f"{self.ibd_path}: file was truncated during reading")
        # Mapped pages count toward the resident memory until they are released.
        self._mapped_bytes += size + MAPPED_PER_READ
        if self._mapped_bytes > MAX_MAPPED_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            content.madvise(mmap.MADV_DONTNEED)
            self._mapped_bytes = 0
        if not (encoding.is_compressed and length):
            return np.frombuffer(content, encoding.dtype, length, offset)
        values = decompress_zlib(content[offset : offset + size], length * encoding.dtype.itemsize)
        if values is None or len(values) != length * encoding.dtype.itemsize:
            raise InputError(f"{self.ibd_path}: spectrum {index % len(self) + 1} is corrupt: zlib decompression failed")
        return np.frombuffer(values, encoding.dtype)

    def _check_uuid(self, text: str) -> bool:
        """Return whether the header has a UUID. Raises `InputError` if the ``.ibd`` has another."""
        try:
            expected = uuid.UUID(text.strip())
        except ValueError:
            self.flaws.append(f"has no UUID, so {self.ibd_path.name} cannot be verified")
            return False
        actual = self._get_mmap()[:UUID_BYTES]
        if actual not in (expected.bytes, expected.bytes_le):  # Windows stores a GUID's first fields as little-endian
            raise InputError(
                f"{self.ibd_path}: UUID mismatch: expected {expected} from {self.path.name}, got "
                f"{uuid.UUID(bytes=actual)}"
            )
        return True

    def _verify_checksums(self) -> list[str]:
        """Return a warning for each wrong checksum in the header. Raises `InputError` if the data is wrong instead."""
        with reading(self.ibd_path, "an .ibd file"):
            matches = compare_checksums(self.ibd_path, self._unverified)
        if matches and not any(matches.values()):
            cause = find_corruption(self) if self._has_uuid else "no UUID shows that the two files belong together"
            if cause:
                raise InputError(
                    f"{self.ibd_path}: file is corrupt: it does not match the checksum in {self.path.name}, and "
                    f"{cause}. Copy or export it again; if it is known to be intact, delete the checksum from the XML"
                )
        self._unverified = {}
        evidence = "another checksum does" if any(matches.values()) else "the spectra show no sign of corruption"
        return [
            f"its {algorithm.upper()} checksum does not match {self.ibd_path.name}, but {evidence}"
            for algorithm, is_match in matches.items()
            if not is_match
        ]

    def _validate_coordinates(self, index: ImzMLIndex) -> np.ndarray:
        coordinates = index.coordinates.copy()
        if (coordinates[:, 2] == ABSENT).all():
            coordinates[:, 2] = 1
        if (coordinates == ABSENT).any():
            row, axis = np.argwhere(coordinates == ABSENT)[0]
            raise InputError(f"{self.path}: spectrum {row + 1} has no position {'xyz'[axis]}")
        ordered = coordinates[np.lexsort(coordinates.T)]
        if duplicate_count := int((ordered[1:] == ordered[:-1]).all(1).sum()):
            self.flaws.append(f"{duplicate_count} spectra duplicate the position of another spectrum; all are kept")
        if index.count is not None and index.count.strip() != str(len(coordinates)):
            self.flaws.append(f"declares {index.count[:20]} spectra but contains {len(coordinates)}")
        return coordinates

    def _read_header(self, index: ImzMLIndex) -> None:
        def get_number(accession: str) -> float | None:
            attributes = index.header.get(accession, {})
            try:
                value = float(attributes.get("value", "").replace(",", "."))
            except ValueError:
                return None
            # Some writers combine the name "micrometer" with the accession of the centimeter.
            units = attributes.get("unitName", "").lower().replace("metre", "meter"), attributes.get("unitAccession")
            value *= next((MICROMETERS_PER_UNIT[unit] for unit in units if unit in MICROMETERS_PER_UNIT), 1)
            return value if 0 < value < math.inf else None

        representations, modes = index.accessions & {CENTROID, PROFILE}, index.accessions & {CONTINUOUS, PROCESSED}
        self.says_centroid = CENTROID in representations if len(representations) == 1 else None
        polarities = [name for accession, name in POLARITIES.items() if accession in index.accessions]
        self.polarity = polarities[0] if len(polarities) == 1 else None
        is_shared = len(np.unique(self._extents[:, 0, OFFSET])) == 1
        if len(modes) != 1 or (CONTINUOUS in modes and not is_shared):
            self.flaws.append(f"is {'continuous' if is_shared else 'processed'}, which its header does not declare")
        columns, rows = map(get_number, PIXEL_COUNTS)
        self.stated_size = (int(columns), int(rows)) if columns and rows else None
        if self.stated_size and (self.coordinates[:, :2] > self.stated_size).any():
            self.flaws.append(f"has pixels outside its declared size of {columns:.0f} x {rows:.0f}; all are kept")
            self.stated_size = None
        (width, height), extent = map(get_number, PIXEL_SIZES), get_number(IMAGE_WIDTH)
        if width and not height and extent and columns and math.isclose(extent / columns, width**0.5, rel_tol=0.1):
            width **= 0.5  # an earlier version of the term meant the pixel area
        self.pixel_size = (width, height or width) if width else None


def find_ibd(path: Path) -> Path:
    """Return the ``.ibd`` in the directory of the ``.imzML`` at `path`, matching the name case-insensitively."""
    expected_path = path.with_suffix(".ibd")
    if expected_path.is_file():
        return expected_path
    candidates = [
        candidate
        for candidate in sorted(path.parent.iterdir())
        if candidate.name.casefold() == expected_path.name.casefold()
    ]
    if not candidates:
        raise InputError(
            f"{expected_path}: no such file; it contains the spectra of {path.name} and must be in the same directory"
        )
    return min(candidates, key=lambda candidate: candidate.stem != path.stem)
