"""Load scans and their masks, and normalize their intensities."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.data import MetaTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type, convert_to_tensor

from monai_ext.data import InputError, Scan, read_scan
from monai_ext.data.class_table import ClassTable, list_ignored_values
from monai_ext.data.modality import check_modality
from monai_ext.data.readers.masks import LabelSource, list_label_files, read_label
from monai_ext.data.readers.scans import read_case_scan
from monai_ext.data.readers.segments import Selection
from monai_ext.data.readers.volumes import LPS_TO_RAS
from monai_ext.ops.memory_order import convert_to_c_order
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.utils.files import StrPath

__all__ = ["LoadScan", "LoadScanMask", "LoadScanMaskd", "LoadScand", "NormalizeScan", "NormalizeScand"]

MAX_SAMPLES = 2**20
MAX_Z_SCORE = 20


class LoadScan(Transform):
    """Read a 2D image as (C, H, W) in display orientation, or a volume as (C, X, Y, Z) on its stored grid.

    The result is a float32 MetaTensor, whose ``mm_per_unit`` is 0 if the file has no voxel size. MONAI's ``LoadImage``
    transposes 2D images and does not verify checksums.

    It also accepts a loaded volume, as MONAI Deploy passes it: a MetaTensor with or without a channel axis.

    Args:
        channels: the number of channels that the model requires. Grayscale images are converted from and to RGB, and
            the volume ``X_0000`` is joined with ``X_0001`` and so on. Any other count is rejected.
    """

    def __init__(self, channels: int | None = None) -> None:
        self.channels = channels

    def __call__(self, path: StrPath | MetaTensor, series: str | int | None = None) -> MetaTensor:
        """Load `path`. `series` selects one of several DICOM series or TIFF scenes, as in `read_scan`."""
        return self._convert(_convert_to_scan(path) if isinstance(path, MetaTensor) else read_scan(path, series))

    def _convert(self, scan: Scan) -> MetaTensor:
        return build_meta_tensor(scan, scan.values if self.channels is None else scan.with_channels(self.channels))


def build_meta_tensor(scan: Scan, values: np.ndarray) -> MetaTensor:
    """Build a float32 MetaTensor of `values` with the path, affine and grid metadata of `scan`."""
    meta = {"filename_or_obj": str(scan.path), "original_channel_dim": 0, "mm_per_unit": 0.0, **scan.grid}
    affine = None if scan.affine is None else torch.from_numpy(scan.affine)
    return MetaTensor(torch.from_numpy(convert_to_c_order(values, np.float32)), affine, meta)


def _convert_to_scan(volume: MetaTensor) -> Scan:
    if volume.ndim not in (3, 4):
        raise InputError(f"expected a file, or a volume shaped (X, Y, Z) or (C, X, Y, Z), got {tuple(volume.shape)}")
    affine = np.asarray(volume.affine, float)
    return Scan(
        Path(volume.meta.get("filename_or_obj", "the volume")),
        volume.numpy().reshape(-1, *volume.shape[-3:]),
        LPS_TO_RAS @ affine if volume.meta.get("space") == "LPS" else affine,
        {"stored_dims": 3, "unit": "mm", "mm_per_unit": 1.0},
    )


class LoadScanMask(Transform):
    """Read the mask of an image from `LoadScan` as class indices, (1, *size), after checking its grid.

    The result is uint8, or int16 if there are more than 256 classes or ignored voxels, which get the index -1. A mask
    value that is neither a class nor ignored is rejected.

    Args:
        label_values: the mask values of classes 1, 2, ... With one class, 1, 255 and 65535 all map to it. With None,
            every nonzero value does.
        plan: a run's plan. Its label values, segment names, colors and ignored values replace `label_values`.
        segments: the names of the segments to read, or a dictionary of each class's segment names.
        ignore_values: the mask values of unlabeled voxels, in addition to those of `plan`.
    """

    def __init__(
        self,
        label_values: Sequence[int] | None = (1,),
        plan: Mapping[str, Any] | None = None,
        segments: Selection | None = None,
        ignore_values: Sequence[int] | None = None,
    ) -> None:
        table = ClassTable(label_values) if plan is None else ClassTable.from_plan(plan)
        self.table = replace(table, ignore_values=[*(table.ignore_values or ()), *list_ignored_values(ignore_values)])
        self.segments = segments

    def __call__(  # type: ignore[override]
        self, path: LabelSource, image: MetaTensor, label_schema: Mapping[str, Any] | None = None
    ) -> MetaTensor:
        grid = image.meta if "unit" in image.meta else {}
        label = read_label(path, Scan(Path(image.meta["filename_or_obj"]), image.numpy(), image.affine.numpy(), grid))
        classes = self.table.encode_label(label, image.shape[1:], path, self.segments, label_schema)
        tensor = torch.from_numpy(convert_to_c_order(classes[None], classes.dtype))
        return MetaTensor(tensor, meta={**image.meta, "filename_or_obj": str(list_label_files(path)[0])})


class NormalizeScan(Transform):
    """Z-score each channel, or map a CT window to -2..2. NaN and infinity are replaced by the minimum value.

    Args:
        window: the minimum and maximum HU.
        has_air: compute the z-score statistics from the pixels above the image's mean, so that they do not depend on
            the amount of air around the body. Use False for crops from within the body.
        modality: ``CT`` rejects an image that is not in HU, and ``MR`` one that is.
        companding: a center and a width in HU. Within `window`, the contrast is highest at the center and falls to
            half at the distance `width` from it, so that soft tissues stay distinct in a window from air to bone.
    """

    def __init__(
        self,
        window: Sequence[float] | None = None,
        has_air: bool = True,
        modality: str | None = None,
        companding: Sequence[float] | None = None,
    ) -> None:
        if window is not None and not (len(window) == 2 and window[0] < window[1]):
            raise InputError(f"window must be [minimum, maximum], got {window!r}")
        if companding is not None and not (window is not None and len(companding) == 2 and companding[1] > 0):
            raise InputError(f"companding must be [center, positive width] and requires window, got {companding!r}")
        self.window, self.has_air, self.modality, self.companding = window, has_air, modality, companding

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        values = convert_to_tensor(img, torch.float32, track_meta=False)
        if not values.sum().isfinite():
            minimum = float(values.nan_to_num(torch.inf, torch.inf, torch.inf).min().nan_to_num(posinf=0))
            values = values.nan_to_num(minimum, minimum, minimum)
        if self.modality:
            check_modality(values.detach().cpu().numpy(), self.modality)
        if self.window is None:
            result = _compute_z_score(values, self.has_air)
        else:
            low, high = self.window
            if low < -200 and values.min() >= 0:
                raise InputError(f"image has no negative value, but the model requires CT in HU ({low:g} to {high:g})")
            result = values.clamp(low, high)
            if self.companding is not None:
                low, high = _compand_in_place(torch.tensor([low, high], dtype=torch.float64), *self.companding).tolist()
                for rows in result.split(max(1, MAX_SAMPLES // result[:, :1].numel()), dim=1):  # limits temporaries
                    _compand_in_place(rows, *self.companding)
            result.sub_((low + high) / 2).mul_(4 / (high - low))
        return convert_to_dst_type(result, img, dtype=torch.float32)[0]


def _compand_in_place(values: torch.Tensor, center: float, width: float) -> torch.Tensor:
    values.sub_(center)
    return values.copy_(values.abs().add_(width).div_(width).log_().copysign_(values))


def _compute_z_score(values: torch.Tensor, has_air: bool) -> torch.Tensor:
    step = max(1, round((values[0].numel() / MAX_SAMPLES) ** (1 / (values.ndim - 1))))
    sample = values[(slice(None), *[slice(None, None, step)] * (values.ndim - 1))].flatten(1).double()
    # Standardize the channels, so that each has equal weight in the body mask regardless of its unit.
    overall_std, overall_mean = torch.std_mean(sample, dim=1, keepdim=True, correction=0)
    overall_std = overall_std.where(overall_std > 0, 1)
    is_body = ((sample - overall_mean) / overall_std).sum(0) >= (-1e-9 if has_air else -torch.inf)
    std, mean = torch.std_mean(sample[:, is_body], dim=1, keepdim=True, correction=0)
    shape = (-1, *[1] * (values.ndim - 1))
    scale = std.maximum(overall_std / 4).float().reshape(shape)  # a constant body would give a zero std
    return (values - mean.float().reshape(shape)).div_(scale).clamp_(-MAX_Z_SCORE, MAX_Z_SCORE)


class LoadScand(DictionaryTransform):
    """Dictionary form of `LoadScan`. It uses the item's ``series`` and ``channel_paths``, if it has them.

    Channel files that name their sequence, such as ``x_flair.nii.gz``, are joined in the order of `channel_names`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        channels: int | None = None,
        allow_missing_keys: bool = False,
        channel_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(keys, LoadScan(channels), allow_missing_keys)
        self.channel_names = channel_names

    def apply(self, data: Mapping[Hashable, Any], key: Hashable) -> MetaTensor:
        if key == "image" and "channel_paths" in data:
            return self.transform._convert(read_case_scan(data, self.channel_names))
        return self.transform(data[key], data.get("series"))


class LoadScanMaskd(DictionaryTransform):
    """Dictionary form of `LoadScanMask`; ``image_key`` holds the loaded image. A case's ``label_schema`` is applied."""

    def __init__(
        self,
        keys: KeysCollection,
        image_key: str = "image",
        label_values: Sequence[int] | None = (1,),
        allow_missing_keys: bool = False,
        plan: Mapping[str, Any] | None = None,
        segments: Selection | None = None,
        ignore_values: Sequence[int] | None = None,
    ) -> None:
        super().__init__(keys, LoadScanMask(label_values, plan, segments, ignore_values), allow_missing_keys)
        self.image_key = image_key

    def apply(self, data: Mapping[Hashable, Any], key: Hashable) -> Any:
        return self.transform(data[key], data[self.image_key], data.get("label_schema"))


class NormalizeScand(DictionaryTransform):
    """Dictionary form of `NormalizeScan`."""

    def __init__(
        self,
        keys: KeysCollection,
        window: Sequence[float] | None = None,
        has_air: bool = True,
        allow_missing_keys: bool = False,
        modality: str | None = None,
        companding: Sequence[float] | None = None,
    ) -> None:
        super().__init__(keys, NormalizeScan(window, has_air, modality, companding), allow_missing_keys)
