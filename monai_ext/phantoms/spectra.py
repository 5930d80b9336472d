"""Synthetic MALDI sections of digested tissue, in which a few peptides distinguish tumor from stroma."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage, sparse, special

from monai_ext.data import MassAxis, write_csv, write_imzml
from monai_ext.data.planning.spectra_axis import ISOTOPE_SPACING

__all__ = ["MaldiSection", "maldi_phantom", "planted_markers", "write_maldi_phantoms"]

MZ_RANGE = (700.0, 3200.0)
BINS = 27_286
PEPTIDE_COUNT, ISOTOPE_COUNT = 400, 6
MARKER_FOLDS = (2.0, 2.0, 2.0, 2.0, 0.5, 0.5)  # abundance ratios of tumor to stroma
RESOLUTION = 5000
# Standard deviations of the logarithm of a peptide's abundance.
PEPTIDE_STD, PATIENT_STD, TISSUE_STD, PIXEL_STD = 1.1, 0.35, 0.2, 0.3
SECTION_DRIFT, ROW_DRIFT = 60e-6, 25e-6


@dataclass
class MaldiSection:
    """One patient's tissue section.

    Attributes:
        mz: (bins,) m/z values.
        intensities: (pixels, bins) ion counts.
        coordinates: (pixels, 2) 1-based x and y. The corners of the grid are not measured.
        is_tumor: (pixels,) boolean labels.
    """

    mz: np.ndarray
    intensities: np.ndarray
    coordinates: np.ndarray
    is_tumor: np.ndarray


def planted_markers(disease: int = 0) -> dict[float, float]:
    """Return each marker's monoisotopic m/z, mapped to its abundance ratio of tumor to stroma."""
    return dict(zip(_sample_peptides(disease)[0].tolist(), MARKER_FOLDS, strict=False))


def maldi_phantom(
    size: tuple[int, int] = (10, 12), seed: int = 0, bins: int = BINS, disease: int = 0, pixel_std: float = PIXEL_STD
) -> MaldiSection:
    """Generate a tissue section on a time-of-flight axis.

    The spectra contain the isotope envelopes of 400 peptides, a decaying baseline and counting noise. Abundances vary
    between patients, between a patient's two tissues and between pixels; masses drift between sections and between
    rows. Six peptides of medium abundance are markers.

    Args:
        size: the number of rows and columns of the pixel grid.
        seed: the random seed of the patient.
        bins: the number of bins of the m/z axis. Peaks are always at least a few bins wide.
        disease: the random seed of the peptides and markers.
        pixel_std: the standard deviation between pixels of the logarithm of each peptide's abundance.
    """
    rng, axis = np.random.default_rng([seed, disease, 1]), MassAxis(*MZ_RANGE, bins, power=0.5)
    masses, abundances = _sample_peptides(disease)

    def sample_smooth_field() -> np.ndarray:
        noise = ndimage.gaussian_filter(rng.normal(size=size), min(size) / 5)
        return (noise - noise.mean()) / noise.std()

    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in size), indexing="ij")
    rows, columns = np.nonzero(np.hypot(y, x) + 0.07 * sample_smooth_field() < 1.1)
    tumor_field = sample_smooth_field()[rows, columns]
    is_tumor = tumor_field > np.quantile(tumor_field, rng.uniform(0.4, 0.7))

    tissues = rng.normal(0, PATIENT_STD, PEPTIDE_COUNT) + rng.normal(0, TISSUE_STD, (2, PEPTIDE_COUNT))
    tissues[1, : len(MARKER_FOLDS)] += np.log(MARKER_FOLDS)
    amounts = abundances * np.exp(tissues[is_tumor * 1] + rng.normal(0, pixel_std, (len(rows), PEPTIDE_COUNT)))
    decay = np.exp((MZ_RANGE[0] - axis.centres) / rng.uniform(400, 900))
    baseline = (rng.uniform(4, 8) + rng.uniform(20, 60) * decay).astype(np.float32)
    drift, widening = rng.normal(0, SECTION_DRIFT), rng.uniform(0.85, 1.2)
    counts = np.empty((len(rows), bins), np.float32)
    for row in np.unique(rows):
        envelopes = _compute_isotope_envelopes(masses * (1 + drift + rng.normal(0, ROW_DRIFT)), axis, widening)
        counts[rows == row] = amounts[rows == row] @ envelopes + baseline
    counts *= np.exp(
        0.25 * sample_smooth_field()[rows, columns, None], dtype=np.float32
    )  # uneven matrix crystallization
    counts += np.sqrt(counts) * rng.standard_normal(counts.shape, np.float32)
    return MaldiSection(axis.centres, counts.round().clip(0), np.column_stack([columns, rows]) + 1, is_tumor)


def write_maldi_phantoms(
    folder: Path,
    patients: int = 20,
    seed: int = 0,
    size: tuple[int, int] = (10, 12),
    bins: int = BINS,
    disease: int = 0,
) -> Path:
    """Write an imzML section and a pixel table per patient, and return their data list. Every fifth is a test case."""
    cases = []
    for patient in range(patients):
        name, section = f"section{patient:02}", maldi_phantom(size, 1_000_000 * seed + patient, bins, disease)
        spectra = ((section.mz, spectrum) for spectrum in section.intensities)
        write_imzml(Path(folder, f"{name}.imzML"), spectra, section.coordinates, pixel_size=50)
        pixels = zip(section.coordinates.tolist(), section.is_tumor, strict=True)
        table = [{"x": x, "y": y, "label": "tumor" if is_tumor else "stroma"} for (x, y), is_tumor in pixels]
        write_csv(Path(folder, f"{name}_labels.csv"), table)
        split = "test" if patient % 5 == 4 else "train"
        cases.append(
            {"image": f"{name}.imzML", "label": f"{name}_labels.csv", "patient": f"phantom{patient:02}", "split": split}
        )
    write_csv(Path(folder, "cases.csv"), cases)
    return Path(folder, "cases.csv")


def _sample_peptides(disease: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the monoisotopic m/z and mean ion count of each peptide. The markers come first."""
    rng = np.random.default_rng([disease, 2])
    nominal = 750 + 2300 * rng.beta(1.5, 2.5, PEPTIDE_COUNT)
    masses = nominal.round() * 1.000495 + rng.normal(0, 0.04, PEPTIDE_COUNT)  # the mass defect of peptides
    abundances = rng.normal(0, PEPTIDE_STD, PEPTIDE_COUNT)
    abundances[: len(MARKER_FOLDS)] = rng.normal(0, 0.3, len(MARKER_FOLDS))
    return masses, 600 * np.exp(abundances)


def _compute_isotope_envelopes(masses: np.ndarray, axis: MassAxis, widening: float) -> sparse.csr_array:
    """Return (peptides, bins) envelopes that sum to 1. An average peptide has one heavy isotope per 1,800 Da."""
    isotopes, mean_heavy_count = np.arange(ISOTOPE_COUNT), masses[:, None] / 1800
    fractions = mean_heavy_count**isotopes * np.exp(-mean_heavy_count) / special.factorial(isotopes)
    position = np.interp(masses[:, None] + ISOTOPE_SPACING * isotopes, axis.centres, np.arange(len(axis)))
    nearest = position.round().astype(int)
    sigma = widening * np.maximum(1, masses[:, None] / (2.355 * RESOLUTION) / (axis.upper - axis.lower)[nearest])
    radius = int(4 * sigma.max())
    bins = (nearest[..., None] + np.arange(-radius, radius + 1)).clip(0, len(axis) - 1)
    shapes = np.exp(-0.5 * ((bins - position[..., None]) / sigma[..., None]) ** 2)
    values = shapes * (fractions / shapes.sum(-1))[..., None]
    peptide = np.broadcast_to(np.arange(len(masses))[:, None, None], bins.shape)
    return sparse.csr_array((values.ravel(), (peptide.ravel(), bins.ravel())), (len(masses), len(axis)))
