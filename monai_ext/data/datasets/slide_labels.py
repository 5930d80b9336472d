"""Read the ground-truth mask of a labeled slide, and sample labeled patches from it."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_ext.data.datalist.cases import map_cases
from monai_ext.data.datalist.patch_classes import CLASSES, get_patch_classes, parse_class
from monai_ext.data.readers.color_images import read_single_image
from monai_ext.data.readers.slides.annotation_classes import Role, get_role
from monai_ext.data.readers.slides.annotations import read_annotation
from monai_ext.data.readers.slides.lookup import open_slide
from monai_ext.data.readers.slides.polygons import POLYGON_EXTENSIONS, read_class_polygons
from monai_ext.data.readers.slides.resolution import read_image_mpp
from monai_ext.data.readers.slides.scaled import ScaledSlide
from monai_ext.data.readers.slides.tissue import compute_tissue_grid
from monai_ext.data.writers.slide_heatmaps import SlideHeatmap
from monai_ext.utils.errors import InputError

__all__ = ["SlideTruth", "balanced_weights", "find_unscaled_shapes", "read_slide_truth", "sample_patches"]

logger = logging.getLogger(__name__)

ANNOTATION_CELL_UM = 7.776  # Camelyon16 scores at level 5 of 0.243 µm pixels
TUMOR_FRACTION = 0.2
LABEL_RULES = ("centre", "share")


@dataclass(frozen=True)
class SlideTruth:
    """A tumor `mask` on a grid of 7.776 µm cells, and the cell size `step` in level-0 (y, x) pixels.

    With other classes than normal and tumor, `class_indices` has the class of each cell, or -1 if it is unannotated.
    """

    mask: np.ndarray
    step: np.ndarray
    class_indices: np.ndarray | None = None

    @property
    def labels(self) -> np.ndarray:
        """The class index of each cell."""
        return self.mask if self.class_indices is None else self.class_indices


def read_slide_truth(case: dict, slide: ScaledSlide | SlideHeatmap) -> SlideTruth | None:
    """Read the ground truth of a case from `read_metastasis_cases`; None for a tumor slide without annotations."""
    step, shape, classes = ANNOTATION_CELL_UM / slide.base_mpp, slide.slide_shape, get_patch_classes([case])
    label, grid_shape = case["label"], np.ceil(shape / step).astype(int)
    if not (isinstance(label, Path) or label == "normal"):
        return None

    def read_mask(groups: Sequence[str] | None = None, value: int | None = None) -> np.ndarray:
        # `read_metastasis_cases` has checked mask_value against all masks.
        return read_annotation(label, shape, step.tolist(), groups, value, slide.origin, allow_missing_value=True)

    if tuple(classes) == CLASSES:
        if label == "normal":
            return SlideTruth(np.zeros(grid_shape, bool), step)
        return SlideTruth(read_mask(case.get("tumor_groups"), case.get("mask_value")), step)
    indices = np.full(grid_shape, 0 if parse_class(classes[0]) == "normal" else -1, np.int16)
    if isinstance(label, Path) and label.suffix.lower() in POLYGON_EXTENSIONS:
        for group in read_class_polygons(label, slide.origin):
            if name := parse_class(group, classes):
                indices[read_mask([group])] = classes.index(name)
            elif get_role(group) is not Role.CONTAINER:
                raise InputError(f"{label}: the annotation class {group!r} is not among classes={classes}")
    elif isinstance(label, Path):
        indices[:] = -1
        for index in range(len(classes)):
            indices[read_mask(value=index)] = index
        if (indices < 0).any():
            raise InputError(f"{label}: mask values must be indices into classes={classes}, from 0 to {index}")
    return SlideTruth(np.isin(indices, list(map(classes.index, case["tumor_classes"]))), step, indices)


def find_unscaled_shapes(cases: Sequence[dict], patch_size: int) -> list[list[int]]:
    """Return the (height, width) of the patches in `cases` of unknown resolution; `patch_size` for slides only."""
    patches = [case for case in cases if not case["is_slide"]]

    def read_shape(case: dict) -> tuple[int, ...] | None:
        return None if case["mpp"] or read_image_mpp(case["image"]) else read_single_image(case["image"]).shape[1:]

    shapes = set(filter(None, map_cases(read_shape, patches, "Reading patch sizes")))
    return sorted(map(list, shapes)) if patches else [[patch_size, patch_size]]


def sample_patches(
    cases: Sequence[dict], mpp: float, size: int, per_class: int = 2000, rule: str = "centre", seed: int = 0
) -> list[dict]:
    """Replace each slide in `cases` with patches sampled from it. Every patch has a class index as ``label``.

    Args:
        cases: the result of `read_metastasis_cases`.
        mpp: the network's µm per pixel.
        size: the patch size in pixels.
        per_class: the maximum number of patches per slide and class. Normal patches are sampled from tissue only.
        rule: ``centre`` labels a patch by its center; ``share`` labels it tumor if its tumor fraction exceeds 20%.
            With other classes than normal and tumor, the center always decides.
        seed: the random seed of the sampling.
    """
    if rule not in LABEL_RULES:
        raise InputError(f"label_rule must be {' or '.join(LABEL_RULES)}, got {rule!r}")

    classes = get_patch_classes(cases)

    def sample_case(case: dict) -> list[dict]:
        metadata = {key: case[key] for key in ("image", "name", "patient", "mpp")}
        if not case["is_slide"]:
            if len(read_single_image(case["image"])) < 3:
                raise InputError(f"{case['image']}: expected an RGB image of H&E, got a grayscale image")
            return [{**metadata, "label": classes.index(case["label"])}]
        with open_slide(case["image"]) as slide:
            if (annotation := read_slide_truth(case, ScaledSlide(slide, mpp, case["mpp"]))) is None:
                logger.warning("%s: tumor slide has no annotations, so no patches are sampled from it", case["image"])
                return []
            tissue = compute_tissue_grid(slide, annotation.step, annotation.mask.shape)
        labels = annotation.labels
        if rule == "share" and annotation.class_indices is None:
            side = 2 * round((size * mpp / ANNOTATION_CELL_UM - 1) / 2) + 1
            labels = ndimage.uniform_filter(labels.astype(np.float32), side, mode="constant") > TUMOR_FRACTION
        rng, patches = np.random.default_rng([seed, zlib.crc32(case["name"].encode(errors="replace"))]), []
        for label in range(len(classes)):
            cells = np.flatnonzero((labels == label) & (tissue | (label > 0)))
            sampled = rng.choice(cells, min(per_class, len(cells)), replace=False)
            centers = (np.column_stack(np.unravel_index(sampled, tissue.shape)) + 0.5) * annotation.step
            patches += [{**metadata, "label": label, "centre": tuple(center)} for center in centers.tolist()]
        return patches

    patches = [patch for case_patches in map_cases(sample_case, cases, "Sampling patches") for patch in case_patches]
    if cases and not patches:
        raise InputError(f"{cases[0]['image']}: no patches in any slide of this split; expected tissue and annotations")
    return patches


def balanced_weights(patches: Sequence[dict], classes: Sequence[str] = CLASSES) -> np.ndarray:
    """Return sampling weights for `patches` that give all `classes` the same total probability."""
    labels = np.array([patch["label"] for patch in patches], int)
    counts = np.bincount(labels, minlength=len(classes))
    if patches and not counts.all():
        raise InputError(f"the training split has no {classes[int(counts.argmin())]} patch; every class is required")
    return 1 / counts[labels]
