"""A data set of H&E phantoms from several labs."""

from pathlib import Path

import numpy as np
from PIL import Image

from monai_ext.data import atomic_write, write_csv
from monai_ext.phantoms.histology import SYNTHETIC_LABS, histology_phantom

__all__ = ["write_stain_phantoms"]


def write_stain_phantoms(folder: Path, patients: int = 40, seed: int = 0) -> Path:
    """Write one tile per patient, cycling through `SYNTHETIC_LABS`, and return the data list's path.

    Every fourth patient is in the test split.
    """
    rows = []
    for patient in range(patients):
        name, lab = f"phantom{patient:02}", patient % len(SYNTHETIC_LABS)
        with atomic_write(folder / "images" / f"{name}.png") as temporary_path:
            image = histology_phantom(160, 1_000_000 * seed + patient, lab).image
            Image.fromarray(np.moveaxis(image, 0, -1)).save(temporary_path)
        split = "test" if patient % 4 == 3 else "train"
        rows.append({"image": f"images/{name}.png", "patient": name, "lab": f"lab {lab + 1}", "split": split})
    write_csv(folder / "cases.csv", rows)
    return folder / "cases.csv"
