import numpy as np

from monai_ext.phantoms import lesion_phantom
from tests.transforms.cases import Case


def make_image():
    return lesion_phantom((48, 40))[0][None].astype(np.float32)


def make_probabilities():
    lesion = 0.1 + 0.8 * np.roll(lesion_phantom((48, 40))[1], 2, axis=0)
    return np.stack([1 - lesion, lesion]).astype(np.float32)


CASES = [
    Case("MostLikelyClass", make_probabilities),
    Case("DropUnsureLesions", make_probabilities),
    Case("NormalizeScan", make_image),
    Case("RandWarpedPatch", make_image, {"size": 32}),
    Case("RandScanIntensity", lambda: make_image() / 100 - 1),
    Case("ActiveContour", make_probabilities, {"iterations": 5}, {"image": make_image}),
]
