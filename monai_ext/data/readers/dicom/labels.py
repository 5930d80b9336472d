"""Read the segments of a DICOM-SEG or an RTSTRUCT."""

from collections.abc import Sequence
from pathlib import Path

from monai_ext.data.readers.dicom.headers import LABEL_MODALITIES, get_text, open_dataset, read_header
from monai_ext.data.readers.dicom.label_grid import LabelGrid
from monai_ext.data.readers.dicom.segmentation import read_segmentation
from monai_ext.data.readers.dicom.series import list_dicom_series
from monai_ext.data.readers.dicom.structure_set import read_structure_set
from monai_ext.data.readers.file_types import is_dicom
from monai_ext.data.readers.scans import Scan
from monai_ext.data.readers.segments import Segment, normalize_segment_name
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath

__all__ = ["read_dicom_segments"]


def find_dicom_label_files(path: Path) -> list[Path]:
    """Return `path` if it is a SEG or RTSTRUCT, or such files in it if it is a directory."""
    if not path.is_dir():
        with reading(path, "a mask"):
            return [path] if is_dicom(path) and read_header(path).modality in LABEL_MODALITIES else []
    return [item.path for item in list_dicom_series(path) if item.content == "labels"]


def check_distinct_segments(paths: Sequence[Path]) -> None:
    """Reject SEG or RTSTRUCT files of one image that share a segment name, as those of two raters or versions do."""
    if len(paths) < 2:
        return
    first_paths: dict[str, Path] = {}
    for path in paths:
        with open_dataset(path, stop_before_pixels=True) as dataset:
            names = [get_text(item, "SegmentLabel") for item in dataset.get("SegmentSequence") or ()]
            names += [get_text(item, "ROIName") for item in dataset.get("StructureSetROISequence") or ()]
        for name in names:
            key = normalize_segment_name(name)
            if key != "background" and (first_path := first_paths.setdefault(key, path)) != path:
                raise InputError(
                    f"{path}: has the segment {name!r}, as does {first_path}, so they may be alternative labels. "
                    "Remove one, or use a JSON data list whose 'label' lists the files to unite"
                )


def read_dicom_segments(path: StrPath, image: Scan) -> list[Segment]:
    """Read the segments of a DICOM-SEG, or the ROIs of an RTSTRUCT, on the grid of `image`.

    Args:
        path: the SEG or RTSTRUCT file.
        image: the DICOM series on which it was drawn, another one in the same frame of reference with parallel
            slices, or a converted copy, such as NIfTI.
    """
    header = read_header(Path(path))
    if header.modality not in LABEL_MODALITIES:
        raise InputError(
            f"{path}: {header.error or f'expected a SEG or RTSTRUCT, got the modality {header.modality!r}'}"
        )
    grid = LabelGrid(header, image)
    with open_dataset(header.path) as dataset:
        return (read_segmentation if header.modality == "SEG" else read_structure_set)(dataset, grid)
