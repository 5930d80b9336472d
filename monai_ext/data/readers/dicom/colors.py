"""Convert between sRGB and DICOM's 16-bit CIELab, with the D65 white point that dcmqi and highdicom use."""

from collections.abc import Sequence

import numpy as np

from monai_ext.data.readers.segments import Color

LAB_OFFSET = np.array([0, 128, 128])
LAB_SCALE = 65535 / np.array([100, 255, 255])


def convert_rgb_to_cielab(color: Sequence[int]) -> list[int]:
    """Encode an 8-bit sRGB `color` as a RecommendedDisplayCIELabValue."""
    from skimage.color import rgb2lab

    return np.rint((rgb2lab(np.divide(color, 255)) + LAB_OFFSET) * LAB_SCALE).clip(0, 65535).astype(int).tolist()


def convert_cielab_to_rgb(values: Sequence[float]) -> Color:
    """Decode a RecommendedDisplayCIELabValue to 8-bit sRGB."""
    from skimage.color import lab2rgb

    red, green, blue = np.rint(255 * lab2rgb(np.divide(values, LAB_SCALE) - LAB_OFFSET)).astype(int).tolist()
    return red, green, blue
