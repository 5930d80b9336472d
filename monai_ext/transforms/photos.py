"""Load RGB images, such as photographs, with the decoder of `LoadScan`."""

from pathlib import Path

import numpy as np
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Transform

from monai_ext.data import InputError
from monai_ext.data.readers.scans import decode_scan
from monai_ext.ops.stain.pixels import convert_to_unit_range
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.segmentation.scans import LoadScanMask, build_meta_tensor
from monai_ext.transforms.stain.rgb import RGBInput
from monai_ext.utils.files import StrPath

__all__ = ["LoadPhoto", "LoadPhotod"]


class LoadPhoto(Transform):
    """Read a 2D image as a (3, H, W) MetaTensor with values from 0 to 1, in display orientation.

    Grayscale is converted to RGB, and transparent pixels become white.
    """

    def __call__(self, path: StrPath) -> MetaTensor:
        scan = decode_scan(Path(path))
        pixels = scan.values
        if pixels.ndim != 3:
            raise InputError(f"{path}: expected one 2D image, got a stack or volume of size {pixels.shape[1:]}")
        if len(pixels) < 3:
            pixels = np.concatenate([pixels[:1], pixels[:1], pixels])
        max_value = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else None
        try:
            rgb = RGBInput(pixels, max_value, is_channel_first=True).tiles[0]
        except InputError as error:
            message = f"{path}: expected a grayscale or RGB image, got {len(scan.values)} {pixels.dtype} channels"
            raise InputError(message) from error
        return build_meta_tensor(scan, convert_to_unit_range(rgb).numpy())


class LoadPhotod(DictionaryTransform):
    """Dictionary form of `LoadPhoto`."""

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, LoadPhoto(), allow_missing_keys)


def check_photo_case(case: dict) -> None:
    """Raise `InputError` unless `case` is an RGB image with a binary mask of the same size; for `read_cases`."""
    LoadScanMask()(case["label"], LoadPhoto()(case["image"]), case.get("label_schema"))
