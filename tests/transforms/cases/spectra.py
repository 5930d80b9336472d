import numpy as np

from tests.transforms.cases import Case

BINS = 120


def generate_spectra(count=3):
    rng = np.random.default_rng(count)
    return (np.linspace(3, 1, BINS) + rng.exponential(1, (count, BINS)) ** 2).astype(np.float32)


def generate_probabilities():
    return np.random.default_rng(0).dirichlet([1, 1], 20).astype(np.float32)


CASES = [
    Case("NormalizeSpectrum", generate_spectra),
    Case("RemoveBaseline", generate_spectra, {"window": 34}),
    Case("SmoothSpectrum", generate_spectra),
    Case(
        "ResampleSpectrum",
        generate_spectra,
        {"axis": {"low": 100, "high": 200, "bins": 50}},
        {"mz": lambda: np.linspace(90, 210, BINS, dtype=np.float32)},
        repeatable=False,
    ),
    Case(
        "AlignSpectrum",
        generate_spectra,
        {"axis": {"low": 100, "high": 200, "bins": 50}, "peaks": [120, 150, 180]},
        {"mz": lambda: np.linspace(90, 210, BINS, dtype=np.float32)},
        repeatable=False,
    ),
    Case(
        "BinSpectrum",
        generate_spectra,
        {"low": 100, "high": 200, "ppm": 20_000},
        {"mz": lambda: np.linspace(90, 210, BINS, dtype=np.float32)},
        repeatable=False,
    ),
    Case("PickPeaks", generate_spectra, {"snr": 2}),
    Case("RandSpectrumJitter", generate_spectra),
    Case("RandFancyPCA", generate_spectra, {"spectra": generate_spectra(6).tolist(), "prob": 1.0}, repeatable=False),
    Case(
        "ApplyPixelCRF",
        generate_probabilities,
        companions={"coordinates": lambda: np.argwhere(np.ones((4, 5))) + 1},
        repeatable=False,
    ),
]
