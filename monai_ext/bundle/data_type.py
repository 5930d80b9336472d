"""Choose the built-in bundle that reads a given type of data."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from monai_ext.data import InputError, split_extension, visible_files
from monai_ext.data.datalist.cases import collect_cases
from monai_ext.data.datalist.layouts import pair_files
from monai_ext.data.datalist.lists import is_directory_description
from monai_ext.data.datalist.patch_classes import CLASS_NAMES
from monai_ext.data.datalist.spectra import detect_file_type
from monai_ext.data.readers.dicom.series import group_dicom_series
from monai_ext.data.readers.file_types import LIST_EXTENSIONS, VOLUME_EXTENSIONS, is_dicom
from monai_ext.data.readers.images import IMAGE_EXTENSIONS, TIFF_EXTENSIONS, is_tiff_stack
from monai_ext.data.readers.slides.lookup import SLIDE_EXTENSIONS, is_slide
from monai_ext.data.readers.slides.polygons import POLYGON_EXTENSIONS
from monai_ext.data.readers.teeth.lookup import MESH_EXTENSIONS
from monai_ext.utils.paths import normalize_name

BUNDLE_BY_DATA_TYPE = {
    "spectra": "msi_tumor_classification",
    "meshes": "teeth_instance_segmentation",
    "slides": "lymph_node_metastasis_wsi",
    "patches": "lymph_node_metastasis_wsi",
    "volumes": "volume_vnet_segmentation",
    "2D images": "lesion_2d_segmentation",
}
SAMPLED_FILE_COUNT = 200


def detect_data_type(data: Path) -> str:
    """Return the key of `BUNDLE_BY_DATA_TYPE` for a directory, a data list or a single file."""
    if not data.exists():
        raise InputError(f"{data}: no such file or directory")
    data = data.parent if data.is_file() and is_directory_description(data) else data
    is_list = data.suffix.lower() in LIST_EXTENSIONS and detect_file_type(data) not in ("spectrum", "pixels")
    cases = collect_cases(data, "class", ()) if data.is_file() and is_list else []
    files = (
        list(visible_files(data)) if data.is_dir() else [case["image"] for case in cases if "image" in case] or [data]
    )
    if any(file.suffix.lower() == ".imzml" for file in files):  # its masks and optical images may outnumber it
        return "spectra"
    sample = files[:: 1 + len(files) // SAMPLED_FILE_COUNT | 1]  # an odd step, since images and masks alternate
    counts = Counter(filter(None, map(_detect_file_content, sample)))
    if not counts:
        raise InputError(f"{data}: contains no images, volumes, slides, meshes or spectra")
    if len(counts) > 1:  # screenshots, textures and masks accompany the other types, and tables accompany images
        for data_type in ("2D images", "spectra"):
            counts[data_type] /= 3  # type: ignore[assignment]
    data_type = max(counts, key=counts.__getitem__)
    return _refine_image_type(data, files, cases) if data_type == "2D images" else data_type


def _detect_file_content(path: Path) -> str | None:
    extension = split_extension(path)[1]
    try:
        if extension in MESH_EXTENSIONS:
            return "meshes"
        if is_dicom(path):
            (series,) = group_dicom_series([path])
            is_slice = any(frame.has_geometry for frame in series.headers[0].frames)
            return "volumes" if is_slice else {"slide": "slides", "images": "2D images"}.get(series.content)
        if extension in VOLUME_EXTENSIONS or path.is_dir():
            return "volumes"
        if extension in SLIDE_EXTENSIONS and is_slide(path):
            return "slides"
        if extension in IMAGE_EXTENSIONS:
            return "volumes" if extension in TIFF_EXTENSIONS and is_tiff_stack(path) else "2D images"
        return "spectra" if detect_file_type(path) in ("spectrum", "pixels") else None
    except ValueError:  # the bundle reports a corrupt file
        return None


def _refine_image_type(data: Path, files: Sequence[Path], listed_cases: Sequence[dict]) -> str:
    """Tell images with masks from patches with a class, and from small slides with polygons."""
    images = [file for file in files if split_extension(file)[1] in IMAGE_EXTENSIONS]
    if data.is_dir():
        if any("label" in case for case in pair_files(data, images, "file")[0]):
            return "2D images"
        stems = {image.stem for image in images}
        labels = [file.name for file in files if file.suffix.lower() in POLYGON_EXTENSIONS and file.stem in stems]
        labels = labels or [case.get("label", "") for case in pair_files(data, images, "class")[0]]
    else:
        labels = [case.get("label", "") for case in listed_cases]
    if any(label.lower().endswith(POLYGON_EXTENSIONS) for label in labels):
        return "slides"
    return "patches" if 2 * sum(normalize_name(label) in CLASS_NAMES for label in labels) > len(labels) else "2D images"
