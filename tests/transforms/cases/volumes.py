import numpy as np

from monai_ext.phantoms import volume_phantom
from tests.transforms.cases import Case

IMAGE, LABEL = volume_phantom((4, 4, 4))


def make_image():
    return IMAGE[None].astype(np.float32).clip(-200, 200) / 100


def make_probabilities():
    organ = 0.1 + 0.8 * (LABEL > 0)
    return np.stack([1 - organ, organ]).astype(np.float32)


def make_label_with_outlier():
    classes = LABEL[None].copy()
    classes[0, 0, 0, 0] = 1
    return classes


CASES = [
    Case("RandVolumePatch", make_image, {"size": [12, 8, 16], "warp_prob": 1.0}),
    Case("FilterPieces", make_label_with_outlier, {"single": [1]}),
    Case("BlockwiseCRF", make_probabilities, {}, {"image": make_image}),
]
