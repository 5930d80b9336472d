"""Detect file corruption that the decoding libraries ignore, returning invalid or partial pixel data."""

import itertools
import math
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from isal import isal_zlib

from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import visible_files

MAX_VALUES = 2**31
MAX_DEFLATE_RATIO = 1032
CHUNK_BYTES = 2**14
ZLIB_OR_GZIP = 32 + 15  # zlib's wbits for automatic header detection
GZIP_FIRST_BYTE = b"\x1f"
MAX_HEADER_LINES = 100_000
MAX_METAIMAGE_DIMENSIONS = 10  # the length of ITK's fixed header arrays


def check_size(path: StrPath, shape: tuple[int, ...]) -> None:
    """Reject the `shape` that a header declares if it is empty or too large, before any allocation."""
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise InputError(f"{path}: header declares the size {' x '.join(map(str, shape))}; expected 1 to 2^31 values")


def check_length(path: Path, declared_bytes: int, is_deflated: bool) -> None:
    """Reject a file that is too short to hold the `declared_bytes` of its header."""
    if declared_bytes > (file_bytes := path.stat().st_size) * (MAX_DEFLATE_RATIO if is_deflated else 1):
        raise InputError(f"{path}: file is truncated: header declares {declared_bytes:,} bytes, got {file_bytes:,}")


def has_missing_segments(page: tifffile.TiffPage) -> bool:
    """Return whether `page` has too few strips or tiles for its size. tifffile would fill them with zeros."""
    return len(page.dataoffsets) < math.prod(page.chunked)


def check_tiff(path: Path, file: tifffile.TiffFile, series: Sequence[tifffile.TiffPageSeries] = ()) -> None:
    """Reject a truncated TIFF, of which tifffile would return the remaining pages, or zeros for the missing ones."""
    series = series or file.series[:1]
    file.filehandle.seek(file.pages.next_page_offset or 0)
    is_complete = file.filehandle.read(file.tiff.offsetsize) == struct.pack(file.tiff.offsetformat, 0)
    if not is_complete or any(has_missing_segments(item.keyframe) or _has_missing_pages(item) for item in series):
        raise InputError(f"{path}: file is truncated or corrupt: TIFF pages or strips are missing")
    page = series[0].keyframe
    if page.compression == tifffile.COMPRESSION.NONE and not (
        page.is_subsampled or page.is_tiled or series[0].is_multifile
    ):
        check_length(path, sum(item.size for item in series) * int(np.min(page.bitspersample)) // 8, False)


def _has_missing_pages(series: tifffile.TiffPageSeries) -> bool:
    return series.kind == "ome" and any(page is None for page in series.pages)


def read_header_fields(path: Path) -> tuple[dict[bytes, bytes], int]:
    """Read the fields of a MetaImage or NRRD header, by lowercase name without spaces, and its length in bytes."""
    fields: dict[bytes, bytes] = {}
    with path.open("rb") as header:
        for line in itertools.islice(header, MAX_HEADER_LINES):
            name, value = (part.strip() for part in [*re.split(rb":=|[=:]", line, maxsplit=1), b""][:2])
            fields[name.lower().replace(b" ", b"")] = value
            if name == b"ElementDataFile" or (not name and b"encoding" in fields):
                break
        return fields, header.tell()


def check_metaimage_dimensions(path: Path) -> None:
    """Reject an MHA or MHD header with an out-of-range ``NDims``, on which ITK would abort the process."""
    match = re.match(rb"[-+]?\d+", read_header_fields(path)[0].get(b"ndims", b""))
    if match and not 1 <= (dimension_count := int(match[0])) <= MAX_METAIMAGE_DIMENSIONS:
        raise InputError(f"{path}: NDims must be from 1 to {MAX_METAIMAGE_DIMENSIONS}, got {dimension_count}")


def check_voxel_data(path: Path, value_count: int, value_bytes: int) -> None:
    """Verify the length and checksum of MHA, MHD, NRRD or NHDR voxel data.

    ITK allocates the declared size before it reads, and returns partial data if decompression fails.
    """
    fields, header_bytes = read_header_fields(path)
    data_name = os.fsdecode(fields.get(b"elementdatafile", fields.get(b"datafile", b"LOCAL")))
    data_path, offset = (path, header_bytes) if data_name.upper() == "LOCAL" else (path.parent / data_name, 0)
    encoding = fields.get(b"encoding", b"raw").lower()
    is_deflated = encoding in (b"gzip", b"gz") or fields.get(b"compresseddata", b"").lower() == b"true"
    is_text = encoding in (b"ascii", b"text", b"txt") or fields.get(b"binarydata", b"").lower() == b"false"
    expected = value_count * (1 if is_text else value_bytes)
    if encoding in (b"bzip2", b"bz2"):
        raise InputError(f"{path}: the encoding bzip2 is not supported; save the file with gzip")
    if data_name.upper().startswith("LIST") or "%" in data_name:  # one file per slice: an upper bound suffices
        actual = sum(file.stat().st_size for file in visible_files(path.parent)) * (MAX_DEFLATE_RATIO**is_deflated)
    elif not data_path.is_file():
        if data_path.with_name(f"{data_path.name}.gz").is_file():  # MetaImage readers try this name too
            return
        raise InputError(f"{path}: its data file {data_name} is missing")
    elif is_deflated:
        actual = _count_inflated_bytes(data_path, offset, int(fields.get(b"lineskip", 0)))
    else:
        actual = data_path.stat().st_size - offset
    if actual < expected:
        raise InputError(f"{path}: voxel data is truncated: expected {expected:,} bytes, got {actual:,}")


def _count_inflated_bytes(path: Path, offset: int, skipped_lines: int) -> int:
    """Decompress zlib or gzip data without keeping it, which verifies its checksum."""
    byte_count, inflater = 0, isal_zlib.decompressobj(ZLIB_OR_GZIP)
    with path.open("rb") as file:
        file.seek(offset)
        for _ in itertools.islice(file, skipped_lines):
            pass
        while chunk := file.read(CHUNK_BYTES):
            byte_count += len(inflater.decompress(chunk))
            if inflater.eof:
                file.seek(-len(inflater.unused_data), os.SEEK_CUR)
                if file.peek(2)[:1] != GZIP_FIRST_BYTE:  # a gzip file may have several members
                    return byte_count
                inflater = isal_zlib.decompressobj(ZLIB_OR_GZIP)
    raise InputError(f"{path}: compressed voxel data is truncated")
