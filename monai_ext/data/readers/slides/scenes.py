"""Present the separately scanned regions of one glass slide as one image."""

import math
from collections.abc import Sequence

import numpy as np

from monai_ext.data.readers.slides.slide import ArraySlide, SlideLevel, intersect_region
from monai_ext.utils.errors import InputError

MIN_GAP_UM = 1000  # keeps the lesions of two scenes apart
DEFAULT_MPP = 0.25
MPP_TOLERANCE = 0.01  # relative


class SceneMosaic(ArraySlide):
    """`scenes` from left to right on a white background, with the levels that all of them have."""

    def __init__(self, scenes: Sequence[ArraySlide]) -> None:
        first = scenes[0]
        if not all(np.allclose(scene.mpp or 0, first.mpp or 0, MPP_TOLERANCE, 0) for scene in scenes):
            raise InputError(
                f"{first.path}: its scenes differ in µm per pixel; "
                "export each as its own file, for example with bfconvert -series"
            )
        factors = sorted(set.intersection(*({level.downsample for level in scene.levels} for scene in scenes)))
        gap, alignment = MIN_GAP_UM / (first.mpp[1] if first.mpp else DEFAULT_MPP), round(factors[-1])
        corners = [(0, 0)]
        for scene in scenes[:-1]:
            corners.append((0, corners[-1][1] + math.ceil((scene.shape[1] + gap) / alignment) * alignment))
        height, width = max(scene.shape[0] for scene in scenes), corners[-1][1] + scenes[-1].shape[1]
        levels = [SlideLevel((math.ceil(height / factor), math.ceil(width / factor)), factor) for factor in factors]
        super().__init__(first.path, levels, first.mpp)
        self._scenes, self.scene_corners, self.icc_profile = scenes, corners, first.icc_profile

    def read_pixels(self, rows: slice, columns: slice, level: int) -> np.ndarray:
        factor, size = self.levels[level].downsample, (rows.stop - rows.start, columns.stop - columns.start)
        region = np.full((*size, 3), 255, np.uint8)
        for scene, (_, left) in zip(self._scenes, self.scene_corners, strict=True):
            index, corner = scene.level_for(factor), (rows.start, columns.start - round(left / factor))
            if windows := intersect_region(corner, size, scene.levels[index].shape):
                region[windows[0]] = scene.read_pixels(*windows[1], index)
        return region
