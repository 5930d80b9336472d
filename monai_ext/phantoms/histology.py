"""Synthetic H&E tiles whose stains, concentrations and nuclei are known."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

__all__ = ["SYNTHETIC_LABS", "HistologyPhantom", "SyntheticLab", "histology_phantom"]


@dataclass(frozen=True)
class SyntheticLab:
    """Staining and scanning parameters: RGB optical densities of the stains, their gains, and the background level."""

    haematoxylin: tuple[float, float, float]
    eosin: tuple[float, float, float]
    strengths: tuple[float, float] = (1.0, 1.0)
    glass: float = 240.0

    @property
    def stains(self) -> np.ndarray:
        """The (3, 2) stain matrix, with unit columns for hematoxylin and eosin."""
        stains = np.array([self.haematoxylin, self.eosin]).T
        return stains / np.linalg.norm(stains, axis=0)


SYNTHETIC_LABS = (
    SyntheticLab((0.60, 0.73, 0.33), (0.20, 0.86, 0.46)),
    SyntheticLab((0.65, 0.72, 0.25), (0.14, 0.93, 0.30), (1.3, 0.8)),
    SyntheticLab((0.54, 0.74, 0.42), (0.24, 0.80, 0.55), (0.65, 1.2)),
    SyntheticLab((0.57, 0.77, 0.28), (0.18, 0.90, 0.38), (0.7, 0.65)),
    SyntheticLab((0.60, 0.70, 0.39), (0.27, 0.85, 0.45), (1.35, 1.3)),
)


@dataclass(frozen=True)
class HistologyPhantom:
    """A synthetic tile and its ground truth."""

    image: np.ndarray  # (3, H, W) uint8
    stains: np.ndarray  # (3, 2)
    concentrations: np.ndarray  # (2, H, W), in natural-log optical density
    nuclei: np.ndarray  # (H, W) bool
    tissue: np.ndarray  # (H, W) bool


def histology_phantom(
    size: int | tuple[int, int] = 256,
    seed: int = 0,
    lab: int | SyntheticLab = 0,
    glass_fraction: float = 0.15,
    noise: float = 0.7,
) -> HistologyPhantom:
    """Generate elliptical nuclei in fibrous stroma, and stain them by the Beer-Lambert law.

    Args:
        size: the side length, or (height, width), in pixels.
        seed: random seed of the tissue geometry, which does not depend on `lab`.
        lab: an index into `SYNTHETIC_LABS`, or a `SyntheticLab`.
        glass_fraction: the fraction of the tile that is background.
        noise: the sensor noise's standard deviation, in 8-bit levels.
    """
    shape = (size, size) if isinstance(size, int) else size
    lab = SYNTHETIC_LABS[lab] if isinstance(lab, int) else lab
    rng = np.random.default_rng(seed)
    tissue_field = _generate_texture(rng, shape, min(shape) / 8)
    tissue = tissue_field >= np.quantile(tissue_field, glass_fraction)
    nuclei = _draw_nuclei(rng, shape) & tissue
    chromatin = 1.4 * np.exp(0.15 * _generate_texture(rng, shape, 1.2))
    fibers = 0.7 * np.exp(0.25 * _generate_texture(rng, shape, (1.0, 4.0)))
    cytoplasm = 0.12 * np.maximum(_generate_texture(rng, shape, 5.0), 0)
    raw_concentrations = np.where(nuclei, [chromatin, np.zeros(shape)], [cytoplasm, fibers]) * tissue
    concentrations = ndimage.gaussian_filter(raw_concentrations, (0, 0.6, 0.6)) * np.reshape(lab.strengths, (2, 1, 1))
    intensity = lab.glass * np.exp(-np.einsum("cs,shw->chw", lab.stains, concentrations))
    image = np.clip(np.rint(intensity + rng.normal(0, noise, intensity.shape)), 0, 255).astype(np.uint8)
    return HistologyPhantom(image, lab.stains, concentrations.astype(np.float32), nuclei, tissue)


def _generate_texture(
    rng: np.random.Generator, shape: tuple[int, int], sigma: float | tuple[float, float]
) -> np.ndarray:
    """Generate Gaussian-filtered noise with unit variance."""
    spectrum = ndimage.fourier_gaussian(np.fft.rfft2(rng.normal(size=shape)), sigma, n=shape[1])
    field = np.fft.irfft2(spectrum, shape)
    return (field - field.mean()) / (field.std() + 1e-12)


def _draw_nuclei(rng: np.random.Generator, shape: tuple[int, int], cell_size: int = 22) -> np.ndarray:
    """Draw at most one ellipse per grid cell, so that nuclei never touch."""
    rows, columns = np.indices(shape)
    draws = rng.random((6, shape[0] // cell_size + 1, shape[1] // cell_size + 1))[
        :, rows // cell_size, columns // cell_size
    ]
    present, shift_y, shift_x, length, width, angle = draws
    y = rows % cell_size - cell_size / 2 + 5 * (shift_y - 0.5)
    x = columns % cell_size - cell_size / 2 + 5 * (shift_x - 0.5)
    cos, sin = np.cos(np.pi * angle), np.sin(np.pi * angle)
    distance = ((x * cos + y * sin) / (5.5 + 2 * length)) ** 2 + ((y * cos - x * sin) / (4 + 1.5 * width)) ** 2
    return (distance < 1) & (present < 0.8)
