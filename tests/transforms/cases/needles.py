import numpy as np

from monai_ext.ops import Needle
from monai_ext.phantoms import speckle_phantom
from tests.transforms.cases import Case

IMAGE = speckle_phantom((32, 32, 32))[None]
NEEDLE = Needle(np.array([0.0, 5, 6]), np.array([12.0, 9, 8]), 1.5)


def create_probabilities():
    return 0.01 + 0.9 * NEEDLE.mask(IMAGE.shape[1:], np.diag([0.5, 0.5, 0.5, 1]))[None].astype(np.float32)


CASES = [
    Case("NormalizeUltrasound", IMAGE.copy),
    Case("RandInsertNeedle", IMAGE.copy, {"spacing": 0.5}),
    Case("FitNeedle", create_probabilities, {"spacing": 0.5}, {"image": IMAGE.copy}),
]
