"""Time each reader, transform, network and metric for spectra on a small input, a large input and 10x the large."""

import math
import shutil
import timeit
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas
import torch
from monai.data import DataLoader, Dataset
from monai.transforms import Lambdad
from PIL import Image
from scipy import ndimage
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline

from benchmarks._harness import time_interleaved
from monai_ext import data, transforms
from monai_ext.handlers import PredictionTable
from monai_ext.inferers import SpectraInferer
from monai_ext.metrics import SpectraScoring, find_markers, to_table
from monai_ext.networks import PCALDA, IsotopeNet, SpectrumLSTM
from monai_ext.phantoms import maldi_phantom

Jobs = dict[str, Callable[[], object]]
BINS, LOADER_ITEM_COUNT, MIN_TIMING_SECONDS = 27_286, 4, 0.01
CLASSES = ["stroma", "tumor"]
NETWORKS = {
    "default": lambda: IsotopeNet(BINS, 2, [], [], local=None, dropout=0, peak_width=4),
    "isotopenet": lambda: IsotopeNet(BINS),
    "bilstm": lambda: SpectrumLSTM(BINS),
}
_get_section = cache(maldi_phantom)


def _generate_spectra(count: int, bins: int = BINS) -> np.ndarray:
    spectra = np.resize(_get_section(bins=bins).intensities, (count, bins))
    return spectra + np.random.default_rng(0).random(spectra.shape, np.float32)


def _generate_coordinates(count: int) -> np.ndarray:
    return np.column_stack(np.divmod(np.arange(count), math.isqrt(count))[::-1]) + 1


def _generate_probabilities(count: int) -> np.ndarray:
    return np.random.default_rng(0).dirichlet([1, 1], count).astype(np.float32)


def _write_imzml(directory: Path, count: int, bins: int) -> Path:
    mz = _get_section(bins=bins).mz
    if not (path := directory / f"{count}_{bins}.imzML").exists():
        data.write_imzml(
            path, ((mz, spectrum) for spectrum in _generate_spectra(count, bins)), _generate_coordinates(count)
        )
    return path


def create_reading_jobs(path: Path) -> Jobs:
    """Return jobs that open `path` and read every spectrum."""
    from pyimzml.ImzMLParser import ImzMLParser

    def run_ours() -> None:
        with data.ImzML(path) as file:
            for index in range(len(file)):
                file.spectrum(index)

    def run_peer() -> None:
        with ImzMLParser(str(path)) as file:
            for index in range(len(file.coordinates)):
                file.getspectrum(index)

    return {"ours": run_ours, "peer": run_peer}


def _create_cube_jobs(directory: Path, count: int) -> Jobs:
    from pyimzml.ImzMLParser import ImzMLParser

    path, reader = _write_imzml(directory, count, 2000), data.ImzMLReader()

    def run_ours() -> None:
        path.touch()  # invalidates the cache of open files
        reader.get_data(reader.read(path))

    def run_peer() -> None:
        with ImzMLParser(str(path)) as file:
            cube = np.zeros((*np.max(file.coordinates, 0)[1::-1], 2000), np.float32)
            for index, (x, y, _) in enumerate(file.coordinates):
                cube[y - 1, x - 1] = file.getspectrum(index)[1]

    return {"ours": run_ours, "peer": run_peer}


def _create_text_jobs(directory: Path, points: int) -> Jobs:
    values = np.column_stack([np.linspace(700, 3200, points), np.resize(_generate_spectra(1), points)])
    np.savetxt(path := directory / "spectrum.csv", values, "%.8g", ",", header="m/z,intensity", comments="")
    return {"ours": partial(data.TextSpectrum, path), "peer": partial(pandas.read_csv, path)}


def _create_label_jobs(is_mask: bool, directory: Path, count: int) -> Jobs:
    source, coordinates = data.ImzML(_write_imzml(directory, count, 16)), _generate_coordinates(count)
    table = pandas.DataFrame(coordinates, columns=["x", "y"])
    if is_mask:
        Image.fromarray(np.eye(*coordinates.max(0)[::-1], dtype=np.uint8)).save(path := directory / "mask.png")
        return {"ours": partial(data.read_pixel_mask, path, source)}
    table.assign(label=np.resize(CLASSES, count)).to_csv(path := directory / "labels.csv", index=False)
    run_peer = lambda: table.merge(pandas.read_csv(path), "left", validate="1:1")  # noqa: E731
    return {"ours": partial(data.read_pixel_table, path, source), "peer": run_peer}


def _create_transform_jobs(
    name: str, run_peer: Callable | None, values: np.ndarray, extra_inputs: dict | None = None, **options: object
) -> Jobs:
    """Return jobs for the array transform, and for the dictionary transform or a ``Lambdad`` peer in a DataLoader."""
    extra_inputs = extra_inputs or {}

    def create_loader_job(transform: Callable) -> Callable:
        return partial(
            list, DataLoader(Dataset([{"x": values, **extra_inputs}] * LOADER_ITEM_COUNT, transform), collate_fn=list)
        )

    jobs = {
        "ours": partial(getattr(transforms, name)(**options), values, *extra_inputs.values()),
        "loader": create_loader_job(getattr(transforms, f"{name}d")("x", **options)),
    }
    return jobs | (
        {
            "peer": partial(run_peer, values),
            "peer's loader": create_loader_job(Lambdad("x", run_peer, track_meta=False)),
        }
        if run_peer
        else {}
    )


def _bind_transform_jobs(name: str, run_peer: Callable, **options: object) -> Callable[[Path, int], Jobs]:
    return lambda _, count: _create_transform_jobs(name, run_peer, _generate_spectra(count), **options)


def _create_resampling_jobs(_: Path, count: int) -> Jobs:
    mz, axis = _get_section(bins=BINS).mz, data.MassAxis(710, 3190, 20_000)

    def run_peer(spectra: np.ndarray) -> np.ndarray:
        edges, bins = (mz[1:] + mz[:-1]) / 2, np.append(axis.lower, axis.upper[-1])
        return np.diff([np.interp(bins, edges, spectrum[:-1].cumsum(dtype=float)) for spectrum in spectra])

    return _create_transform_jobs("ResampleSpectrum", run_peer, _generate_spectra(count), {"mz": mz}, axis=axis)


def _jitter_with_numpy(spectra: np.ndarray) -> np.ndarray:
    position = np.arange(float(BINS))
    return np.stack([np.interp(position - 0.3, position, spectrum) * 1.05 for spectrum in spectra])


def _create_fancy_pca_jobs(_: Path, count: int) -> Jobs:
    fitted = PCA(32).fit(training := _generate_spectra(64))
    run_peer = lambda spectra: spectra + (0.2 * fitted.transform(spectra)) @ fitted.components_  # noqa: E731
    return _create_transform_jobs("RandFancyPCA", run_peer, _generate_spectra(count), spectra=training, prob=1.0)


def _create_pca_lda_jobs(_: Path, count: int) -> Jobs:
    features, labels = np.log1p(_generate_spectra(count, 6820)), np.arange(count) % 2
    run_peer = make_pipeline(PCA(min(100, count // 2)), LinearDiscriminantAnalysis())
    run_ours = partial(PCALDA(6820).fit, torch.from_numpy(features)[:, None], torch.from_numpy(labels))
    return {"ours": run_ours, "peer": partial(run_peer.fit, features, labels)}


def _create_network_jobs(name: str, _: Path, count: int) -> Jobs:
    network, spectra = NETWORKS[name]().eval(), torch.from_numpy(_generate_spectra(count))[:, None]
    run_peer = torch.no_grad()(lambda: torch.cat([network(batch).softmax(1) for batch in spectra.split(128)]))
    return {"ours": partial(SpectraInferer(), spectra, network), "peer": run_peer}


def _create_scoring_jobs(_: Path, count: int) -> Jobs:
    scoring, probabilities, labels = SpectraScoring(CLASSES), _generate_probabilities(count), np.arange(count) % 2
    item = {"pred": torch.from_numpy(probabilities), "label": labels}

    def run_peer() -> None:
        predicted = probabilities.argmax(1)
        metrics.balanced_accuracy_score(labels, predicted), metrics.f1_score(labels, predicted, average="macro")
        metrics.roc_auc_score(labels, probabilities[:, 1])

    return {"ours": lambda: scoring.summary(to_table([scoring.case(item)])), "peer": run_peer}


def _create_marker_jobs(_: Path, count: int) -> Jobs:
    sample = torch.from_numpy(_generate_spectra(count))[:, None], torch.arange(count) % 2
    return {
        "ours": partial(find_markers, NETWORKS["default"]().eval(), *sample, data.MassAxis(700, 3200, BINS), CLASSES)
    }


def _create_table_jobs(directory: Path, count: int) -> Jobs:
    probabilities, coordinates, image = _generate_probabilities(count), _generate_coordinates(count), "section.imzML"

    def run_ours() -> None:
        shutil.rmtree(directory / "out", ignore_errors=True)
        table = PredictionTable(directory / "out", [{"image": image}], CLASSES)
        table.add(image, probabilities, coordinates)
        table.finish()

    def run_peer() -> None:
        columns = dict(zip(["x", "y", *CLASSES], [*coordinates.T, *probabilities.T], strict=True))
        with data.atomic_write(directory / "peer.csv") as path:
            pandas.DataFrame(
                {"image": image, "prediction": np.take(CLASSES, probabilities.argmax(1)), **columns}
            ).to_csv(path)

    return {"ours": run_ours, "peer": run_peer}


# The title with the size unit, the peer, the small and large sizes, and the job factory.
PARTS: list[tuple[str, str, int, int, Callable[[Path, int], Jobs]]] = [
    (
        "`ImzML`, spectra",
        "pyimzML",
        20,
        1000,
        lambda directory, count: create_reading_jobs(_write_imzml(directory, count, 2000)),
    ),
    ("`ImzMLReader`, spectra", "pyimzML", 20, 1000, _create_cube_jobs),
    ("`TextSpectrum`, points", "pandas", 500, BINS, _create_text_jobs),
    ("`read_pixel_table`, pixels", "pandas", 100, 5000, partial(_create_label_jobs, False)),
    ("`read_pixel_mask`, pixels", "", 100, 5000, partial(_create_label_jobs, True)),
    (
        "`NormalizeSpectrum`, spectra",
        "NumPy",
        1,
        32,
        _bind_transform_jobs("NormalizeSpectrum", lambda x: x / np.abs(x).mean(1, keepdims=True)),
    ),
    (
        "`RemoveBaseline`, spectra",
        "SciPy",
        1,
        32,
        _bind_transform_jobs("RemoveBaseline", partial(ndimage.white_tophat, size=(1, 545)), window=545),
    ),
    (
        "`SmoothSpectrum`, spectra",
        "SciPy",
        1,
        32,
        _bind_transform_jobs("SmoothSpectrum", partial(ndimage.gaussian_filter1d, sigma=2), sigma=2),
    ),
    ("`ResampleSpectrum`, spectra", "NumPy", 1, 32, _create_resampling_jobs),
    ("`RandSpectrumJitter`, spectra", "NumPy", 1, 32, _bind_transform_jobs("RandSpectrumJitter", _jitter_with_numpy)),
    ("`RandFancyPCA`, spectra", "scikit-learn", 1, 32, _create_fancy_pca_jobs),
    (
        "`ApplyPixelCRF`, pixels",
        "",
        100,
        20_000,
        lambda _, count: _create_transform_jobs(
            "ApplyPixelCRF", None, _generate_probabilities(count), {"coordinates": _generate_coordinates(count)}
        ),
    ),
    ("`PCALDA.fit`, spectra", "scikit-learn", 30, 300, _create_pca_lda_jobs),
    ("`SpectraInferer`, default, spectra", "plain batches", 1, 256, partial(_create_network_jobs, "default")),
    ("`SpectraInferer`, `isotopenet`, spectra", "plain batches", 1, 8, partial(_create_network_jobs, "isotopenet")),
    ("`SpectraInferer`, `bilstm`, spectra", "plain batches", 1, 256, partial(_create_network_jobs, "bilstm")),
    ("`SpectraScoring`, pixels", "scikit-learn", 100, 50_000, _create_scoring_jobs),
    ("`find_markers`, spectra", "", 10, 200, _create_marker_jobs),
    ("`PredictionTable`, rows", "pandas", 100, 10_000, _create_table_jobs),
]


def _time_jobs(jobs: Jobs) -> dict[str, float]:
    """Return the seconds per call of each job. Short jobs are repeated to reach `MIN_TIMING_SECONDS`."""
    jobs["ours"]()
    calls = math.ceil(MIN_TIMING_SECONDS / timeit.timeit(jobs["ours"], number=1))
    seconds = time_interleaved({name: partial(timeit.timeit, job, number=calls) for name, job in jobs.items()}, 3)
    return {name: total / calls for name, total in seconds.items()}


def time_parts(directory: Path, keywords: list[str]) -> list[dict]:
    """Return one row per input size for each part whose title contains one of `keywords`."""
    rows = []
    for title, peer_name, small, large, create_jobs in PARTS:
        for size in (small, large, 10 * large) if any(keyword in title for keyword in keywords or [""]) else ():
            jobs = create_jobs(directory, size)
            seconds = _time_jobs({name: job for name, job in jobs.items() if size <= large or "loader" not in name})
            row = {"Job": title, "Size": size, "Ours, ms": 1000 * seconds["ours"]}
            if peer_name:
                row |= {
                    "Peer": peer_name,
                    "Its ms": 1000 * seconds["peer"],
                    "Times faster": seconds["peer"] / seconds["ours"],
                }
            if "loader" in seconds:
                row["In a DataLoader, ms"] = 1000 * seconds["loader"] / LOADER_ITEM_COUNT
                row |= {"Times faster there": seconds["peer's loader"] / seconds["loader"]} if peer_name else {}
            rows.append(row)
    return rows
