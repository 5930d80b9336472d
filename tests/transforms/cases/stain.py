from monai_ext.phantoms import histology_phantom
from tests.transforms.cases import Case


def tile():
    return histology_phantom((48, 56), lab=1).image


CASES = [
    Case("MacenkoNormalize", tile),
    Case("ReinhardNormalize", tile),
    Case("VahadaneNormalize", tile),
    Case("KhanNormalize", tile),
    Case("BejnordiNormalize", tile),
    Case("SeparateStains", tile),
    Case("RandStainJitter", tile, {"prob": 1.0}),
    Case("RandHSLJitter", tile, {"prob": 1.0}),
]
