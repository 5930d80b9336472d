"""The backend for DICOM slides whose tiles OpenSlide cannot decode, such as JPEG-LS."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread, encaps, uid
from pydicom.pixels import as_pixel_options

from monai_ext.data.readers.dicom.codecs import TRANSFER_SYNTAXES, create_decoder
from monai_ext.data.readers.dicom.frames import get_numbers
from monai_ext.data.readers.dicom.headers import has_dicom_signature, read_header
from monai_ext.data.readers.slides.dicom import group_dicom_slides
from monai_ext.data.readers.slides.segment_grid import MAX_TILE_SIDE, SegmentGrid
from monai_ext.data.readers.slides.slide import ArraySlide, build_levels, validate_mpp
from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import visible_files

OPENSLIDE_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEG2000Lossless, uid.JPEG2000)
PIXEL_DATA_HEADER_BYTES, ITEM_HEADER_BYTES = 12, 8


class DicomTilesFile(ArraySlide):
    """The compressed levels of the DICOM slide that `path` belongs to."""

    def __init__(self, path: Path) -> None:
        (members,) = (
            files for files in group_dicom_slides(visible_files(path.parent, deep=False)).values() if path in files
        )
        instances = defaultdict(list)
        for file in members:
            with file.open("rb") as stream:
                dataset = dcmread(stream, stop_before_pixels=True)
                if "VOLUME" in dataset.ImageType and dataset.file_meta.TransferSyntaxUID in TRANSFER_SYNTAXES:
                    instances[dataset.TotalPixelMatrixColumns].append((file, dataset, stream.tell()))
        if not instances:
            raise InputError(f"{path}: its series has no compressed pyramid level")
        self._levels = [_Level(instances[width]) for width in sorted(instances, reverse=True)]
        finest = instances[max(instances)][0][1]
        self.icc_profile = (finest.get("OpticalPathSequence") or [finest])[0].get("ICCProfile")
        measures = (finest.get("SharedFunctionalGroupsSequence") or [finest])[0].get("PixelMeasuresSequence")
        spacing_mm = (measures and get_numbers(measures[0], "PixelSpacing")) or (0, 0)
        mpp = validate_mpp(*(1000 * length for length in spacing_mm))
        super().__init__(path, build_levels([level.shape for level in self._levels]), mpp)

    @staticmethod
    def supports_file(path: Path) -> bool:
        """Return whether `path` is a DICOM slide that needs this backend."""
        if not has_dicom_signature(path):
            return False
        header = read_header(path)
        return header.modality == "SM" and header.transfer_syntax in set(TRANSFER_SYNTAXES) - set(OPENSLIDE_SYNTAXES)

    def read_pixels(self, rows: slice, columns: slice, level: int) -> np.ndarray:
        return self._levels[level].read(rows, columns, 255)


class _Level(SegmentGrid):
    """The tiles of one level. Each of `instances` is a file, its header and the offset of its pixel data."""

    def __init__(self, instances: Sequence[tuple[Path, Dataset, int]]) -> None:
        path, first, _ = instances[0]
        self._syntax, self._options = first.file_meta.TransferSyntaxUID, as_pixel_options(first, number_of_frames=1)
        self._options.pop("extended_offsets", None)
        if (first.SamplesPerPixel, first.BitsAllocated) != (3, 8) or max(first.Rows, first.Columns) > MAX_TILE_SIDE:
            raise InputError(f"{path}: expected 8-bit RGB tiles of at most {MAX_TILE_SIDE} px")
        shape = first.TotalPixelMatrixRows, first.TotalPixelMatrixColumns
        super().__init__(shape, (first.Rows, first.Columns), 3, np.dtype(np.uint8))
        self._tiles: dict[int, tuple[Path, int, int]] = {}
        for file, dataset, offset in instances:
            for index, (start, stop) in zip(
                self._index_frames(file, dataset), _locate_frames(file, dataset, offset), strict=True
            ):
                self._tiles.setdefault(index, (file, start, stop))
        if _is_tiled_full(first) and not all(index in self._tiles for index in range(self.segment_count)):
            raise InputError(f"{path}: slide is incomplete: too few tiles for {shape[1]} x {shape[0]} px")

    def _index_frames(self, path: Path, dataset: Dataset) -> Sequence[int]:
        """Return the tile index of each frame. Those of the middle focal plane are within the grid."""
        if _is_tiled_full(dataset):
            plane = dataset.get("TotalPixelMatrixFocalPlanes", 1) // 2
            start = dataset.get("ConcatenationFrameOffsetNumber", 0) - plane * self.segment_count
            return range(start, start + int(dataset.NumberOfFrames))
        items = [groups.PlanePositionSlideSequence[0] for groups in dataset.PerFrameFunctionalGroupsSequence]
        corners = [
            (item.RowPositionInTotalImagePixelMatrix, item.ColumnPositionInTotalImagePixelMatrix) for item in items
        ]
        cells, remainders = np.divmod(np.subtract(corners, 1), self.segment_shape)
        if remainders.any():
            raise InputError(f"{path}: tiles do not lie on a regular grid")
        return np.asarray(np.ravel_multi_index(cells.T, self.grid_shape)).tolist()

    def decode_segment(self, index: int) -> np.ndarray | None:
        if index not in self._tiles:
            return None
        path, start, stop = self._tiles[index]
        with path.open("rb") as file:
            file.seek(start)
            items = encaps.itemize_fragment(b"") + file.read(stop - start)  # preceded by an empty offset table
        return create_decoder(self._syntax).as_array(items, index=0, **self._options)[0]


def _is_tiled_full(dataset: Dataset) -> bool:
    return dataset.get("DimensionOrganizationType") == "TILED_FULL" or "PerFrameFunctionalGroupsSequence" not in dataset


def _locate_frames(path: Path, dataset: Dataset, pixel_offset: int) -> list[tuple[int, int]]:
    """Return the byte range of the fragments of each frame."""
    with path.open("rb") as file:
        file.seek(pixel_offset + PIXEL_DATA_HEADER_BYTES)
        offsets = encaps.parse_basic_offsets(file)
        fragment_count, starts = encaps.parse_fragments(file)
        if starts:
            file.seek(starts[-1] + ITEM_HEADER_BYTES // 2)
            end = starts[-1] + ITEM_HEADER_BYTES + int.from_bytes(file.read(4), "little")
    frame_count = int(dataset.get("NumberOfFrames", 1))
    if fragment_count < frame_count or end > path.stat().st_size:
        raise InputError(f"{path}: file is truncated: expected {frame_count} tiles")
    starts = [starts[0] + offset for offset in offsets] if fragment_count > frame_count else starts
    return list(zip(starts, [*starts[1:], end], strict=True))
