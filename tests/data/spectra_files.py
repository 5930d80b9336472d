"""Small files of spectra and pixel labels for tests."""

import numpy as np

from monai_ext.data import (
    ImzML,
    write_imzml,
)

COORDINATES = np.argwhere(np.ones((4, 3))) + 1
MZ = np.linspace(10, 20, 200) ** 2
TABLE = "x,y,label\n" + "".join(f"{x},{y},{'ab'[x > 2]}\n" for x, y in COORDINATES.tolist())


def write_section(path, mz=MZ, coordinates=COORDINATES, **options):
    """Write and open an imzML file in which each spectrum's intensity is its index plus 1."""
    write_imzml(
        path, [(mz, np.full(len(mz), index + 1.0)) for index in range(len(coordinates))], coordinates, **options
    )
    return ImzML(path)


def write_text(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def write_text_spectrum(path, mz=MZ):
    return write_text(path, "X,Y\n" + "".join(f"{value},{1 + index % 3}\n" for index, value in enumerate(mz)))
