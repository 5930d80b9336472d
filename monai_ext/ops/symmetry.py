"""The fast radial symmetry transform of Loy and Zelinsky (2003)."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

__all__ = ["radial_symmetry"]


def radial_symmetry(image: np.ndarray, radii: Sequence[float], strictness: float = 2.0) -> np.ndarray:
    """Score each pixel of an (H, W) image as the center of a bright disc.

    Each pixel with an above-average gradient magnitude votes for the point one radius along its gradient. Votes are
    unweighted, so the score does not depend on the contrast of a disc.

    Args:
        image: intensities in which discs have high values.
        radii: disc radii, in pixels.
        strictness: exponent of the vote counts. Higher values suppress straight edges more.
    """
    gradient = np.stack([ndimage.gaussian_filter(image.astype(np.float32), 1, order) for order in ((1, 0), (0, 1))])
    magnitude = np.hypot(*gradient)
    is_edge = magnitude > magnitude.mean()
    positions, directions = np.array(is_edge.nonzero()), gradient[:, is_edge] / magnitude[is_edge]
    symmetry = np.zeros(image.shape, np.float32)
    for radius in radii:
        targets = np.rint(positions + radius * directions).astype(np.intp)
        inside = ((targets >= 0) & (targets < np.array(image.shape)[:, None])).all(axis=0)
        votes = np.bincount(targets[0, inside] * image.shape[1] + targets[1, inside], minlength=image.size)
        # Nuclei are not circular, so votes scatter in proportion to the radius: smooth them before exponentiation.
        smoothed_votes = ndimage.gaussian_filter(votes.reshape(image.shape).astype(np.float32), radius / 4)
        symmetry += (smoothed_votes * radius) ** strictness  # a disc's peak is the same at every radius
    return symmetry / len(radii)
