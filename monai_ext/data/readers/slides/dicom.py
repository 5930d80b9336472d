"""Group the files of DICOM whole-slide images. A slide is a series with one file per level, label and overview."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from monai_ext.data.readers.dicom.headers import has_dicom_signature
from monai_ext.data.readers.images import IMAGE_EXTENSIONS
from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import split_extension, visible_files

HEADER_KEYWORDS = ("SeriesInstanceUID", "ImageType", "TotalPixelMatrixColumns")


class _Instance(NamedTuple):
    path: Path
    series_uid: str
    width: int  # 0 for a label, overview or thumbnail


def group_dicom_slides(files: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return the files of each slide among `files`, by the file of its finest level. Other files are omitted.

    A corrupt DICOM file counts as a slide, so that it is reported and its patient is not staged without it.
    """
    series = defaultdict(list)
    for instance in filter(None, map(_read_instance, files)):
        series[instance.path.parent, instance.series_uid].append(instance)
    return {
        max(instances, key=lambda instance: instance.width).path: [instance.path for instance in instances]
        for instances in series.values()
    }


def find_dicom_slides(files: Iterable[Path]) -> list[Path]:
    """Return one path per slide among `files`: its directory if that holds only its files, or else its finest level."""
    slides = group_dicom_slides(files)
    slide_counts = Counter(path.parent for path in slides)
    return [
        path.parent if len(members) > 1 and slide_counts[path.parent] == 1 else path for path, members in slides.items()
    ]


def drop_repeated_slides(cases: list[dict]) -> list[dict]:
    """Keep one case per DICOM slide. A shell pattern names each of its files, and each file opens the whole slide."""
    files = (case["image"] for case in cases if split_extension(case["image"])[1] not in IMAGE_EXTENSIONS)
    repeated = {file for path, members in group_dicom_slides(files).items() for file in members if file != path}
    return [case for case in cases if case["image"] not in repeated]


def find_dicom_slide_file(directory: Path) -> Path:
    """Return the file of the finest level of the only slide in `directory`."""
    slides = list(group_dicom_slides(visible_files(directory, deep=False)))
    if len(slides) != 1:
        raise InputError(f"{directory}: expected the files of one DICOM slide, got {len(slides)} slides")
    return slides[0]


def _read_instance(path: Path) -> _Instance | None:
    import pydicom

    if not path.is_file() or not (path.suffix.lower() == ".dcm" or has_dicom_signature(path)):
        return None
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(HEADER_KEYWORDS))
        if header.file_meta.MediaStorageSOPClassUID != pydicom.uid.VLWholeSlideMicroscopyImageStorage:
            return None
        width = header.TotalPixelMatrixColumns if "VOLUME" in header.ImageType else 0
        return _Instance(path, str(header.SeriesInstanceUID), width)
    except Exception:  # `open_slide` reports the cause
        return _Instance(path, path.name, 0)
