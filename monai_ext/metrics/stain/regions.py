"""The regions of an H&E image in which color constancy is measured."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from skimage.color import rgb2hed
from skimage.feature import peak_local_max
from skimage.filters import threshold_otsu
from skimage.segmentation import watershed

from monai_ext.ops.symmetry import radial_symmetry

__all__ = ["find_nuclei", "find_stain_regions"]

REGIONS = ("nuclei", "haematoxylin", "eosin")
NUCLEUS_RADII = (4, 6, 9, 13)  # pixels; lymphocytes at 20x to tumor cells at 40x
BACKGROUND_INTENSITY = 220
MAX_GRAY_CHROMA = 12
MIN_BACKGROUND_LEVEL = 200


def find_stain_regions(image: np.ndarray, radii: Sequence[float] = NUCLEUS_RADII) -> dict[str, np.ndarray]:
    """Return three (H, W) masks of a (3, H, W) uint8 image. To compare methods, compute them on the original.

    - ``hematoxylin``: tissue above Otsu's threshold on the hematoxylin channel.
    - ``nuclei``: the thesis's measure, see `find_nuclei`.
    - ``eosin``: tissue at least two pixels from those masks and the background. The thesis annotated it manually.
    """
    if image.ndim != 3 or len(image) != 3 or image.dtype != np.uint8:
        raise ValueError(f"image must be uint8 with shape (3, H, W), got {image.dtype} of shape {image.shape}")
    tissue = image.mean(axis=0) < BACKGROUND_INTENSITY
    if not tissue.any():
        return dict.fromkeys(REGIONS, tissue)
    hematoxylin = rgb2hed(image, channel_axis=0)[0]
    stained = tissue & (hematoxylin > threshold_otsu(hematoxylin[tissue]))
    nuclei = tissue & (find_nuclei(hematoxylin, stained, radii) > 0)
    is_chromatic = (
        np.ptp(image, axis=0) > MAX_GRAY_CHROMA
    )  # some scanners have a gray background below BACKGROUND_INTENSITY
    eosin = ndimage.binary_erosion(tissue & is_chromatic & ~stained & ~nuclei, iterations=2)
    return dict(zip(REGIONS, (nuclei, stained, eosin), strict=True))


def find_background(image: np.ndarray) -> np.ndarray:
    """Return the (H, W) mask of the bright, gray pixels of a (3, H, W) uint8 image, two pixels or more from others."""
    is_bright_gray = (image.min(axis=0) > MIN_BACKGROUND_LEVEL) & (np.ptp(image, axis=0) <= MAX_GRAY_CHROMA)
    return ndimage.binary_erosion(is_bright_gray, iterations=2)


def find_nuclei(haematoxylin: np.ndarray, stained: np.ndarray, radii: Sequence[float] = NUCLEUS_RADII) -> np.ndarray:
    """Label nuclei 1, 2, ... by fast radial symmetry, then a marker-controlled watershed on the gradient.

    Args:
        haematoxylin: (H, W) concentrations.
        stained: (H, W) mask of the candidate positions of nucleus centers.
        radii: the nuclei's radii, in pixels.
    """
    symmetry = radial_symmetry(haematoxylin, radii) * stained
    min_distance = max(1, round(min(radii) * 1.5))
    centers = peak_local_max(symmetry, min_distance=min_distance, threshold_rel=0.15, exclude_border=False)
    if not len(centers):
        return np.zeros(stained.shape, np.int32)
    seeds = np.zeros(stained.shape, np.int32)
    seeds[tuple(centers.T)] = np.arange(1, len(centers) + 1)
    distance, nearest = ndimage.distance_transform_edt(seeds == 0, return_indices=True)
    markers = np.where(distance <= min(radii) / 2, seeds[tuple(nearest)], 0)
    background = len(centers) + 1
    is_background = (distance > 1.5 * max(radii)) | (ndimage.uniform_filter(stained * 1.0, 5) < 0.2)
    markers[(markers == 0) & is_background] = background
    labels = watershed(ndimage.gaussian_gradient_magnitude(haematoxylin, min(radii) / 2), markers)
    return np.where(labels == background, 0, labels)
