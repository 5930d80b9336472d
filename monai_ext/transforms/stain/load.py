"""Loading of RGB image files."""

import torch
from monai.config import KeysCollection
from monai.transforms import Transform

from monai_ext.data import InputError, is_slide
from monai_ext.ops.stain.pixels import convert_to_uint8
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.stain.rgb import RGBInput
from monai_ext.utils.files import StrPath

__all__ = ["LoadRGB", "LoadRGBd"]


class LoadRGB(Transform):
    """Read a color image as a (3, H, W) uint8 tensor, with EXIF orientation applied and transparent pixels white."""

    def __call__(self, path: StrPath) -> torch.Tensor:
        if is_slide(path):
            raise InputError(f"{path}: expected an image tile, got a whole slide; extract tiles from it first")
        return convert_to_uint8(RGBInput.read(path).tiles[0])


class LoadRGBd(DictionaryTransform):
    """Dictionary form of `LoadRGB`."""

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, LoadRGB(), allow_missing_keys)


def check_rgb_case(case: dict) -> None:
    """Raise `InputError` unless ``case["image"]`` is a color image file. Pass it to `read_cases` as `inspect`."""
    LoadRGB()(case["image"])
