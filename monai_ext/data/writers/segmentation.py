"""Write a segmentation on the grid of its input file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import tifffile
from isal import igzip
from PIL import Image

from monai_ext.data.class_table import ClassTable
from monai_ext.data.readers.file_types import is_dicom
from monai_ext.data.readers.images import is_tiff_stack
from monai_ext.data.readers.scans import is_volume_file
from monai_ext.data.readers.slicer import NRRD_EXTENSIONS
from monai_ext.data.readers.volumes import choose_nifti_affine
from monai_ext.data.writers.dicom_segmentation import write_dicom_segmentation
from monai_ext.data.writers.dicom_structure_set import write_structure_set
from monai_ext.data.writers.slicer import write_slicer_segmentation
from monai_ext.ops.memory_order import convert_to_c_order
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath, atomic_write

__all__ = ["SegmentationWriter"]

# Each function takes the path, the class indices without a channel axis, the loaded image and the classes.
WriteFormat = Callable[[Path, np.ndarray, Any, ClassTable], None]
FORMATS: dict[str, tuple[str, WriteFormat]] = {
    "slicer": ("_pred.seg.nrrd", write_slicer_segmentation),
    "dicom_seg": ("_pred.seg.dcm", write_dicom_segmentation),
    "rtstruct": ("_pred.rtstruct.dcm", write_structure_set),
}
MAX_PNG_VALUE = 65535


class SegmentationWriter:
    """Write a case's prediction: ``NAME_pred.png`` for a 2D image, ``NAME_pred.nii.gz`` for a volume.

    Args:
        output_dir: directory for the predictions; created if missing.
        probabilities: also write the ``probabilities``, one map per class, as ``NAME_prob.tif`` or ``.nii.gz``.
        plan: a run's plan, for the label values, names and colors of its classes. Without it, class indices are
            written, in no additional format.
        formats: the additional formats: ``slicer`` for ``NAME_pred.seg.nrrd``, ``dicom_seg`` for ``NAME_pred.seg.dcm``
            and ``rtstruct`` for ``NAME_pred.rtstruct.dcm``. None selects those that match the input or the training
            masks, which never includes ``rtstruct``.
        class_indices: write class indices instead of the label values.
        record: called with each item before its files are written, as `VolumeTable` requires.
    """

    def __init__(
        self,
        output_dir: StrPath,
        probabilities: bool = False,
        plan: Mapping[str, Any] | None = None,
        formats: str | Sequence[str] | None = None,
        class_indices: bool = False,
        record: Callable[[Mapping[str, Any]], object] | None = None,
    ) -> None:
        self.output_dir = Path(str(output_dir))
        self.probabilities, self.record = probabilities, record
        self.formats = [formats] if isinstance(formats, str) else formats
        self.table = None if plan is None else ClassTable.from_plan(plan)
        if self.table and class_indices:
            mask_format = "slicer" if self.table.mask_format == "slicer" else None
            self.table = replace(self.table, label_values=range(1, len(self.table.classes)), mask_format=mask_format)
        if unknown := [name for name in self.formats or () if name not in FORMATS]:
            raise InputError(f"output_formats may list {', '.join(FORMATS)}; got {unknown[0]!r}")
        if self.formats and not self.table:
            raise ValueError(f"formats={formats!r} requires plan, which provides the class names")

    def outputs(self, case: Mapping[str, Any]) -> list[Path]:
        """List the output files of `case`, without decoding its image."""
        source = Path(case["image"])
        paths = self._get_output_paths(
            case["name"], is_volume_file(source) or is_tiff_stack(source, case.get("series"))
        )
        return [*paths, *self._select_formats(case["name"], source)]

    def __call__(self, item: Mapping[str, Any]) -> None:
        image, classes = item["image"], item["pred"].cpu().numpy()[0]
        classes = classes if classes.dtype == np.int16 else classes.astype(np.uint8, copy=False)
        if self.record:
            self.record(item)
        prediction_path, *probability_paths = self._get_output_paths(item["name"], image.ndim == 4)
        with atomic_write(prediction_path) as temporary_path:
            self._write_label_map(temporary_path, classes, image)
        for path in probability_paths:
            values = item["probabilities"].cpu().numpy()
            with atomic_write(path) as temporary_path:
                if image.ndim == 4:
                    _write_nifti(temporary_path, values, image.meta)
                else:
                    tifffile.imwrite(temporary_path, values, photometric="minisblack", metadata={"axes": "CYX"})
        if self.table:
            source = Path(getattr(image, "meta", {}).get("filename_or_obj", ""))
            for path, write in self._select_formats(item["name"], source).items():
                with atomic_write(path) as temporary_path:
                    write(temporary_path, classes, image, self.table)

    def _write_label_map(self, path: Path, classes: np.ndarray, image: Any) -> None:
        table = self.table
        if table and table.mask_format == "rgb" and image.ndim == 3:
            Image.fromarray(table.convert_to_rgb(classes)).save(path)
            return
        values = table.convert_to_values(classes) if table else classes
        if image.ndim == 4:
            _write_nifti(path, convert_to_c_order(values.T[None], values.dtype)[0].T, image.meta)
        elif path.suffix == ".tif":
            tifffile.imwrite(path, values, photometric="minisblack", compression="zlib")
        else:
            output = Image.fromarray(values)
            if table and table.mask_format == "palette":
                palette = np.zeros((256, 3), np.uint8)
                palette[table.output_values] = table.list_colors()
                output.putpalette(palette.tobytes())
            output.save(path)

    def _get_output_paths(self, name: str, is_volume: bool) -> list[Path]:
        suffixes = ["_pred.nii.gz", "_prob.nii.gz"] if is_volume else ["_pred.png", "_prob.tif"]
        table = self.table
        if not is_volume and table and table.mask_format != "rgb" and max(table.output_values) > MAX_PNG_VALUE:
            suffixes[0] = "_pred.tif"
        return [self.output_dir / f"{name}{suffix}" for suffix in suffixes[: 1 + self.probabilities]]

    def _select_formats(self, name: str, source: Path) -> dict[Path, WriteFormat]:
        """Return the path and the write function of each additional format for the input `source`."""
        if self.table is None:
            return {}
        formats = self.formats
        if formats is None:
            formats = []
            if self.table.mask_format == "slicer" or source.suffix.lower() in NRRD_EXTENSIONS:
                formats.append("slicer")
            if source.name and (source.is_dir() or is_dicom(source)):
                formats.append("dicom_seg")
        return {self.output_dir / f"{name}{FORMATS[key][0]}": FORMATS[key][1] for key in formats}


def _write_nifti(path: Path, values: np.ndarray, meta: Mapping[str, Any]) -> None:
    # igzip is faster than nibabel's zlib. The header gets no time and no name, so equal predictions give equal files.
    with path.open("wb") as file, igzip.IGzipFile("", "wb", fileobj=file, mtime=0) as stream:
        _build_nifti_image(values, meta).to_stream(stream)


def _build_nifti_image(values: np.ndarray, meta: Mapping[str, Any]) -> nibabel.Nifti1Image:
    if values.ndim == 4:
        values = np.moveaxis(values, 0, -1)
    elif meta.get("stored_dims") == 2:
        values = values[..., 0]
    header, affine = nibabel.Nifti1Header(), np.asarray(meta["affine"])
    header.set_data_dtype(np.float32 if values.dtype.kind == "f" else values.dtype)  # NIfTI has no float16
    header.set_data_shape(values.shape)
    header.set_xyzt_units(meta.get("unit", "unknown"))
    header.set_qform(affine, "unknown")
    header.set_sform(affine, "aligned")
    for name, value in meta.get("nifti_geometry", {}).items():
        header[name] = value
    # nibabel replaces the header's geometry if it differs from the affine, which a placeholder sform always does.
    is_on_input_grid = np.allclose(choose_nifti_affine(header), affine, atol=1e-5)
    return nibabel.Nifti1Image(values, None if is_on_input_grid else affine, header)
