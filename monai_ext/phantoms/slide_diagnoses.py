"""Small synthetic slides that have only a diagnosis."""

from pathlib import Path

import numpy as np

from monai_ext.data import write_csv, write_pyramid
from monai_ext.phantoms.slides import MPP, slide_phantom
from monai_ext.utils.files import StrPath

__all__ = ["write_diagnosis_phantoms"]

SHAPE = (256, 384)


def write_diagnosis_phantoms(directory: StrPath, patients: int = 30, seed: int = 0) -> Path:
    """Write one slide per patient, every second one with a lesion, and return the path of the table of diagnoses.

    The last third of the patients are marked ``test``.
    """
    directory, rng, rows = Path(directory), np.random.default_rng(seed), []
    for patient in range(patients):
        center, name = rng.uniform(0.3, 0.7, 2) * SHAPE, f"patient_{patient:03d}"
        lesions = [(*center, 60, 75)] if patient % 2 else []
        pixels = slide_phantom(SHAPE, lesions, 1000 * seed + patient)

        def read_region(corner: tuple[int, int], size: tuple[int, int], pixels: np.ndarray = pixels) -> np.ndarray:
            return pixels[:, corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]

        write_pyramid(directory / f"{name}.tif", SHAPE, read_region, (MPP, MPP))
        split = "test" if patient >= patients - patients // 3 else "train"
        rows.append(
            {"image": f"{name}.tif", "label": "tumor" if lesions else "normal", "patient": name, "split": split}
        )
    write_csv(directory / "diagnoses.csv", rows)
    return directory / "diagnoses.csv"
