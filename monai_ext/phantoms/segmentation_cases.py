"""Write image and label phantoms with their case list."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from PIL import Image

from monai_ext.data import atomic_write, write_csv


class PhantomCase(NamedTuple):
    """One case. `files` maps the relative paths of its image and its label, in this order, to their content."""

    patient_index: int
    patient: str
    files: dict[str, np.ndarray | nibabel.Nifti1Image]


def write_phantom_cases(directory: Path, cases: Iterable[PhantomCase]) -> Path:
    """Write `cases` and their ``cases.csv``, whose path is returned. Every fifth patient is in the test split."""
    rows = []
    for patient_index, patient, files in cases:
        for relative_path, content in files.items():
            with atomic_write(directory / relative_path) as temporary_path:
                if isinstance(content, np.ndarray):
                    Image.fromarray(content).save(temporary_path)
                else:
                    content.to_filename(temporary_path)
        image, label = files
        split = "test" if patient_index % 5 == 4 else "train"
        rows.append({"image": image, "label": label, "patient": patient, "split": split})
    write_csv(directory / "cases.csv", rows)
    return directory / "cases.csv"
