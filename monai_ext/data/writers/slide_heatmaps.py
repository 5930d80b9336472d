"""A slide's tumor heatmap, and its TIFF format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import atomic_write

__all__ = ["SlideHeatmap"]

FORMAT_VERSION = 2  # in version 1, the summary has the slide's image, name and patient instead of its digest


@dataclass(frozen=True)
class SlideHeatmap:
    """Tumor probabilities on a grid that starts at the slide's corner. Pairs are (y, x).

    Attributes:
        tumor: (H, W) float32, 0 on background.
        tissue: (H, W) bool.
        step: the cell size in level-0 pixels.
        base_mpp: µm per pixel of level 0.
        slide_shape: (height, width) of level 0.
        low: for the CRF, the selected channels of the 768-d descriptor, as (channels, tissue cells in row order).
        high: the same for the 32-d descriptor.
        origin: see `Slide`.
        classes: the (H, W) float16 probabilities by class name, if the classes are not normal and tumor.
        rejection: the reason why the slide cannot be staged, or None.
    """

    tumor: np.ndarray
    tissue: np.ndarray
    step: np.ndarray
    base_mpp: np.ndarray
    slide_shape: tuple[int, int]
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    origin: tuple[int, int] = (0, 0)
    classes: Mapping[str, np.ndarray] | None = None
    rejection: str | None = None

    @property
    def cell_um(self) -> np.ndarray:
        """The cell size in µm."""
        return self.step * self.base_mpp

    def sample(self, values: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Sample `values`, a grid of the same slide with cells of `step` level-0 pixels, at this grid's centers."""
        axes = zip(self.tumor.shape, self.step / step, values.shape, strict=True)
        indices = (np.minimum((np.arange(count) + 0.5) * ratio, side - 1).astype(int) for count, ratio, side in axes)
        return values[np.ix_(*indices)]


def write_heatmap(path: Path, heatmap: SlideHeatmap, summary: Mapping[str, Any]) -> None:
    """Write a float32 TIFF with its resolution. Its description is JSON with the cell size and the slide's `summary`.

    Heatmaps are shared as images, so `summary` must not contain a path or a patient ID.
    """
    _write_tiff(path, heatmap.tumor, heatmap, {"slide": summary})


def write_class_heatmaps(path: Path, heatmap: SlideHeatmap) -> None:
    """Write a TIFF like `write_heatmap`, with one page per class. Its description lists the ``classes``."""
    classes = heatmap.classes or {}
    _write_tiff(path, np.stack(list(classes.values())), heatmap, {"classes": list(classes)})


def _write_tiff(path: Path, values: np.ndarray, heatmap: SlideHeatmap, content: Mapping[str, Any]) -> None:
    step_y, step_x = heatmap.step.tolist()
    description = {"format_version": FORMAT_VERSION, "downsample_x": step_x, "downsample_y": step_y, **content}
    with atomic_write(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            values.astype(np.float32),
            photometric="minisblack",
            compression="zlib",
            resolution=tuple(1e4 / heatmap.cell_um[::-1]),
            resolutionunit="CENTIMETER",
            description=json.dumps(description),
            metadata=None,
        )


def read_heatmap_summary(path: Path) -> dict[str, Any]:
    """Return the `summary` that `write_heatmap` stored in `path`."""
    with reading(path, "a heatmap"), tifffile.TiffFile(path) as file:
        description = json.loads(file.pages.first.description)
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path}: format_version {version} is newer than {FORMAT_VERSION}; "
                "upgrade monai_ext, or choose another output directory"
            )
        return description["slide"]
