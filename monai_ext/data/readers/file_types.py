"""Recognize image files by extension, and directories that contain a DICOM series."""

from collections.abc import Collection
from pathlib import Path

from monai_ext.data.readers.dicom.headers import has_dicom_signature
from monai_ext.data.readers.dicom.selection import find_dicom_paths
from monai_ext.data.readers.images import IMAGE_EXTENSIONS
from monai_ext.data.readers.slides.dicom import find_dicom_slides
from monai_ext.data.readers.slides.lookup import accepts_slides
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension, visible_files

NIFTI_EXTENSIONS = (".nii", ".nii.gz")
DICOM_EXTENSION = ".dcm"
VOLUME_EXTENSIONS = (*NIFTI_EXTENSIONS, ".nrrd", ".nhdr", ".mha", ".mhd", DICOM_EXTENSION)
SCAN_EXTENSIONS = (*IMAGE_EXTENSIONS, *VOLUME_EXTENSIONS)
LIST_EXTENSIONS = (".csv", ".tsv", ".txt", ".json")
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".tabular", ".tab")


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file. For an unknown extension, check the ``DICM`` signature."""
    extension = split_extension(path)[1]
    if extension in (*SCAN_EXTENSIONS, *LIST_EXTENSIONS) or path.name == "DICOMDIR" or not path.is_file():
        return extension == DICOM_EXTENSION
    return has_dicom_signature(path)


def find_images(directory: StrPath, extensions: Collection[str], skipped: dict[Path, str] | None = None) -> list[Path]:
    """Return the files under `directory` with one of `extensions`. A DICOM series is represented by its directory.

    `skipped` receives the DICOM reports, localizers and the like, each with its reason.
    """
    images, dicom_files, has_slides = [], [], accepts_slides(extensions)
    for path in visible_files(directory):
        if (DICOM_EXTENSION in extensions or has_slides) and is_dicom(path):
            dicom_files.append(path)
        elif split_extension(path)[1] in extensions:
            images.append(path)
    return sorted(images + (find_dicom_slides(dicom_files) if has_slides else find_dicom_paths(dicom_files, skipped)))
