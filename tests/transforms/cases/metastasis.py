from monai_ext.transforms import VahadaneNormalize
from tests.transforms.cases import Case
from tests.transforms.cases.stain import tile

NORMALIZERS = [VahadaneNormalize(sparsity=step / 500) for step in range(100)]
CASES = [
    Case("JPEG2000Compress", tile, {"ratio": 8}),
    Case("RandJPEG2000Compress", tile, {"prob": 1.0, "ratios": [3 + step / 10 for step in range(200)]}),
    Case("RandOrientedCrop", tile, {"size": 32, "shift": 8, "warp": 0.2}),
    Case("RandScanArtifacts", tile, {"prob": 1.0}),
    Case("RandScannerJitter", tile),
    Case("RandStainNormalize", tile, {"prob": 1.0, "normalizers": NORMALIZERS}),
]
