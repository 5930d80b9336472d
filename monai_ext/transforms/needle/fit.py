"""Conversion of needle probabilities to fitted needles and their mask."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type, convert_to_numpy

from monai_ext.data import InputError
from monai_ext.data.views.needle import check_beam_axis, check_max_needles, get_affine_in_mm
from monai_ext.ops.needle.confidence import orient_needle, shift_confidence, track_needle_orientation
from monai_ext.ops.needle.detection import detect_repeatedly, select_separate_needles
from monai_ext.ops.needle.fit import check_axis_model
from monai_ext.ops.needle.shape import BeamAxis, Needle, rasterize_needles
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = ["FitNeedle", "FitNeedled"]

MAX_CANDIDATES = 6
MAX_ROUNDING_MM = 0.4
DETAILS = ("needles", "measured", "confidences", "others", "all_needles", "all_measured")


class FitNeedle(Transform):
    """Fit needles to each frame of probabilities (T, X, Y, Z), and return the masks of the fitted cylinders.

    The second argument is the normalized image. Its affine defines the mm coordinates, and it is 0 outside the field of
    view.

    Args:
        axis: see `ops.fit_needles`.
        min_confidence: detection threshold. Below it, no needle is reported and the mask is empty.
        beam_axis: see `ops.orient_needle`.
        check_echo: see `ops.judge_needle`. Disable it for needles that are not brighter than their surroundings.
        diameters: the known needle diameters, in mm. The nearest replaces the measured diameter if it is within 0.4 mm,
            because blur makes the measurement of a thin needle unreliable.
        spacing: voxel size in mm, which overrides the image's affine.
        max_needles: the maximum number of needles per frame. The most confident ones are kept.
        confidence_offset: offset of the confidence's log odds, as fitted by `NeedleCalibrator`.

    Attributes:
        needles: the result of the last call, the most confident `Needle` or None for each frame.
        measured: `needles` before the diameters are rounded.
        confidences: the confidence of each frame's best candidate, even if it is below `min_confidence`.
        others: the number of additional, separate candidates in each frame that reach `min_confidence`.
        all_needles: the list of the needles of each frame, by descending confidence.
        all_measured: `all_needles` before the diameters are rounded.
    """

    def __init__(
        self,
        axis: str = "auto",
        min_confidence: float = 0.5,
        beam_axis: BeamAxis = None,
        check_echo: bool = True,
        diameters: Sequence[float] | None = None,
        spacing: float | None = None,
        max_needles: int = 1,
        confidence_offset: float = 0.0,
    ) -> None:
        if not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence must be from 0 to 1, got {min_confidence!r}")
        self.axis, self.min_confidence, self.check_echo = check_axis_model(axis), min_confidence, check_echo
        self.beam_axis, self.spacing = check_beam_axis(beam_axis), spacing
        self.max_needles, self.confidence_offset = check_max_needles(max_needles), confidence_offset
        self.diameters = list(diameters or ())
        if not all(isinstance(diameter, int | float) and diameter > 0 for diameter in self.diameters):
            raise InputError(
                f"diameters must be a list of positive numbers in mm, such as [0.72, 1.47]; got {diameters!r}"
            )
        self.needles: list[Needle | None] = []
        self.measured: list[Needle | None] = []
        self.confidences: list[float] = []
        self.others: list[int] = []
        self.all_needles: list[list[Needle]] = []
        self.all_measured: list[list[Needle]] = []

    def __call__(self, probabilities: NdarrayOrTensor, image: NdarrayOrTensor) -> NdarrayOrTensor:  # type: ignore[override]
        affine, masks = get_affine_in_mm(image, self.spacing), np.zeros(probabilities.shape, np.uint8)
        self.all_needles, self.all_measured, self.confidences, self.others = [], [], [], []
        threshold, measured = shift_confidence(self.min_confidence, -self.confidence_offset), list[Needle]()
        for mask, frame, volume in zip(masks, convert_to_numpy(probabilities), convert_to_numpy(image), strict=True):
            options = MAX_CANDIDATES, self.axis, self.check_echo, threshold, self.max_needles
            ranked = detect_repeatedly((frame, affine), (volume, affine), *options)
            separate = select_separate_needles(ranked, threshold)
            oriented = (
                orient_needle(needle, volume, affine, self.beam_axis) for needle in separate[: self.max_needles]
            )
            measured = [self._calibrate_confidence(track_needle_orientation(needle, measured)) for needle in oriented]
            self.confidences.append(self._calibrate_confidence(ranked[0]).confidence if ranked else 0.0)
            self.others.append(len(separate[1:]))
            self.all_measured.append(measured)
            self.all_needles.append([self._round_diameter(needle) for needle in measured])
            mask[:] = rasterize_needles(self.all_needles[-1], mask.shape, affine)
        self.needles = [needles[0] if needles else None for needles in self.all_needles]
        self.measured = [needles[0] if needles else None for needles in self.all_measured]
        return convert_to_dst_type(masks, probabilities, dtype=torch.uint8)[0]

    def _calibrate_confidence(self, needle: Needle) -> Needle:
        return replace(needle, confidence=shift_confidence(needle.confidence, self.confidence_offset))

    def _round_diameter(self, needle: Needle) -> Needle:
        nearest = min(self.diameters, key=lambda known: abs(known - needle.diameter), default=needle.diameter)
        return replace(needle, diameter=nearest) if abs(nearest - needle.diameter) <= MAX_ROUNDING_MM else needle


class FitNeedled(DictionaryTransform):
    """Dictionary form of `FitNeedle`.

    With `details`, the output also has the attributes of `FitNeedle` and the input ``probabilities``, which
    `NeedleWriter` and `NeedleScoring` require. A data loader cannot collate those attributes.
    """

    def __init__(
        self,
        keys: KeysCollection,
        image_key: str = "image",
        axis: str = "auto",
        min_confidence: float = 0.5,
        beam_axis: BeamAxis = None,
        check_echo: bool = True,
        diameters: Sequence[float] | None = None,
        spacing: float | None = None,
        details: bool = False,
        allow_missing_keys: bool = False,
        max_needles: int = 1,
        confidence_offset: float = 0.0,
    ) -> None:
        fit = FitNeedle(axis, min_confidence, beam_axis, check_echo, diameters, spacing, max_needles, confidence_offset)
        super().__init__(keys, fit, allow_missing_keys, [image_key])
        self.details = details

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = super().__call__(data)
        if self.details and (keys := list(self.key_iterator(data))):
            result["probabilities"] = data[keys[-1]]
            result |= {name: getattr(self.transform, name) for name in DETAILS}
        return result
