"""Hash the files that make up an input, and the values that define a job."""

import glob
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.readers.dicom.selection import filter_series
from monai_ext.data.readers.dicom.series import list_dicom_series
from monai_ext.data.readers.spectra.imzml import find_ibd
from monai_ext.utils.arrays import move_to_host
from monai_ext.utils.errors import reading
from monai_ext.utils.paths import visible_files

CHUNK_BYTES = 2**20
MAX_UNSAMPLED_BYTES = 64 * CHUNK_BYTES
DIGEST_LENGTH = 24
_DATA_FILE_FIELD = re.compile(rb"^\s*(?:ElementDataFile|data ?file)\s*[=:]\s*(.*)", re.I | re.M | re.S)


def list_input_files(case: Mapping[str, Any]) -> list[Path]:
    """List the files that are read for `case`: its image, or the files of that directory, and any sidecar files."""
    image = Path(case["image"])
    if image.is_dir():
        # A DICOM series may lie in subdirectories, and so may the outputs of a previous job.
        scans = filter_series(list_dicom_series(image), None) if any(map(Path.is_dir, image.iterdir())) else []
        return sorted({*visible_files(image, deep=False), *(file for scan in scans for file in scan.files)})
    return [file for path in case.get("channel_paths", [image]) for file in (path, *_list_sidecar_files(path))]


def _list_sidecar_files(path: Path) -> list[Path]:
    match path.suffix.lower():
        case ".imzml":
            return [find_ibd(path)]
        case ".mhd" | ".nhdr":
            return _list_voxel_files(path)
        case ".mrxs":
            return list(visible_files(path.with_suffix("")))
        case ".vms" | ".vmu":  # an INI file, whose values include the names of its images
            names = re.findall(rb"=\s*(.*\S)", path.read_bytes())
            return [file for name in names if (file := path.parent / os.fsdecode(name)).is_file()]
    return []


def _list_voxel_files(header: Path) -> list[Path]:
    """List the files that a MetaImage or NRRD `header` names: one file, a ``LIST``, or a printf pattern."""
    with header.open("rb") as file:
        if not (match := _DATA_FILE_FIELD.search(file.read(CHUNK_BYTES))):
            return []
    name, *next_lines = (line.strip() for line in os.fsdecode(match[1]).split("\n"))
    if re.fullmatch(r"LIST(\s.*)?", name):
        paths = [header.parent / line for line in next_lines]
    elif pattern := re.fullmatch(r"(.*)%\d*d(\S*)\s.*", name):
        prefix = glob.escape(str(header.parent / pattern[1]))
        paths = sorted(map(Path, glob.glob(f"{prefix}[0-9]*{glob.escape(pattern[2])}")))  # noqa: PTH207
    else:
        paths = [header.parent / name]
    return [path for path in paths if path.is_file()]


def compute_files_digest(paths: Iterable[Path], sample_count: int | None = None) -> str:
    """Hash the sizes and bytes of `paths`.

    With `sample_count`, only that many evenly spaced chunks are read from a file above `MAX_UNSAMPLED_BYTES`.
    """
    digest = hashlib.sha256()
    for path in paths:
        with reading(path, "an image"), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(str(size).encode())
            offsets: Iterable[int] = range(0, size, CHUNK_BYTES)
            if sample_count and size > MAX_UNSAMPLED_BYTES:
                offsets = [(size - CHUNK_BYTES) * index // (sample_count - 1) for index in range(sample_count)]
            for offset in offsets:
                file.seek(offset)
                digest.update(file.read(min(CHUNK_BYTES, size)))
    return digest.hexdigest()[:DIGEST_LENGTH]


def compute_value_digest(value: Any) -> str:
    """Hash nested containers of JSON values, paths, arrays and networks. Of any other object, only the type counts."""
    return hashlib.sha256(json.dumps(value, default=_convert_to_json).encode()).hexdigest()[:DIGEST_LENGTH]


def _convert_to_json(value: Any) -> Any:
    if torch := sys.modules.get("torch"):  # no tensor exists before torch is imported
        if isinstance(value, torch.nn.Module):
            return value.state_dict()
        if isinstance(value, torch.Tensor):
            value = move_to_host(value.float())
    if isinstance(value, np.ndarray | np.generic):
        numbers = np.asarray(value, np.float32)
        return [numbers.shape, hashlib.sha256(numbers.tobytes()).hexdigest()]
    return os.fspath(value) if isinstance(value, os.PathLike) else type(value).__name__
