"""Compare the dense CRF with pydensecrf in time and label errors, on simulated probabilities and descriptors."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.special import softmax

from benchmarks._harness import get_data_directory, print_table, time_interleaved
from monai_ext.ops import GaussianKernel, dense_crf, dense_crf_trace
from monai_ext.transforms import ApplyDenseCRF, SlideCRF, SlideCRFSettings
from monai_ext.transforms.metastasis.slide_crf import SlideGraph

Row = dict[str, object]


def create_regions(shape: Sequence[int], size: float, fraction: float, seed: int) -> np.ndarray:
    """Return smooth regions that cover `fraction` of the grid."""
    field = gaussian_filter(np.random.default_rng(seed).standard_normal(shape, np.float32), size)
    return field > np.quantile(field, 1 - fraction)


def simulate_probabilities(label: np.ndarray, classes: int = 2) -> np.ndarray:
    """Simulate a weak classifier's probabilities, with spatially correlated noise."""
    noise = np.random.default_rng(0).standard_normal((classes, *label.shape), np.float32)
    noise = gaussian_filter(noise, (0, *[0.7] * label.ndim))
    return softmax(noise / noise.std() + np.float32(2) * np.stack([label == index for index in range(classes)]), 0)


def simulate_descriptors(label: np.ndarray, channels: int, contrast: float) -> np.ndarray:
    """Return five channels that respond to tumor, then uninformative ones, all with noise of standard deviation 1."""
    maps = np.random.default_rng(channels).standard_normal((channels, *label.shape), np.float32)
    maps[:5] += contrast * label
    return maps


def create_slide_crf(
    label: np.ndarray, sigma: float, feature_sigma: float = 1
) -> tuple[list[GaussianKernel], Callable[..., np.ndarray]]:
    """Return the kernels that `SlideCRF` builds, and a call of it that includes feature selection."""
    settings = SlideCRFSettings(sigma=sigma, low_sigma=feature_sigma, high_sigma=feature_sigma)
    low, high = simulate_descriptors(label, 64, 1.5), simulate_descriptors(label, 32, 2.5)
    tumor, tissue = simulate_probabilities(label)[1], np.ones_like(label)
    kernels = SlideGraph(tumor, tissue, low, high, settings).create_kernels(settings)
    return kernels, partial(SlideCRF(settings), tumor, tissue, low, high)


class Peer:
    """A subprocess that runs pydensecrf on precomputed inputs, so that only its inference is timed."""

    def __init__(self, process: subprocess.Popen, temporary_directory: Path, repeats: int) -> None:
        self.process, self.directory, self.repeats, self.count = process, temporary_directory, repeats, 0

    def solve_problem(self, path: Path) -> None:
        print(path, file=self.process.stdin, flush=True)
        if not self.process.stdout.readline():
            sys.exit("pydensecrf failed")

    def compare_results(
        self,
        name: str,
        label: np.ndarray,
        prior: np.ndarray,
        kernels: list[GaussianKernel],
        iterations: int,
        others: Mapping[str, Callable[[], np.ndarray]],
    ) -> Iterator[Row]:
        self.count += 1
        path, points = self.directory / f"{self.count}.npz", {}
        for index, kernel in enumerate(kernels):
            parts = [np.indices(label.shape)[::-1] / kernel.sigma]
            parts += [] if kernel.features is None else [kernel.features / kernel.feature_sigma]
            points[f"points{index}"] = np.concatenate(parts).reshape(-1, label.size).astype(np.float32, order="C")
        unary, weights = -np.log(prior).reshape(len(prior), -1), [kernel.weight for kernel in kernels]
        np.savez(path, unary=unary, weights=weights, iterations=iterations, **points)
        jobs = {"dense_crf": partial(dense_crf, prior, kernels, iterations), **others}
        seconds = time_interleaved({**jobs, "peer": partial(self.solve_problem, path)}, self.repeats)
        peer_labels = np.load(path.with_suffix(".npy")).reshape(prior.shape).argmax(0)
        for entry_point, job in jobs.items():
            result = job()
            predicted = result.argmax(0) if result.ndim > label.ndim else result > 0.5
            yield {
                "problem": name,
                "through": entry_point,
                "ours, s": seconds[entry_point],
                "pydensecrf, s": seconds["peer"],
                "pydensecrf / ours": seconds["peer"] / seconds[entry_point],
                "errors before": (prior.argmax(0) != label).sum(),
                "after ours": (predicted != label).sum(),
                "after pydensecrf": (peer_labels != label).sum(),
            }


def compare_grid(peer: Peer) -> Iterator[Row]:
    """200,704 nodes, Eq. 3.11, 30 iterations. Wide feature sigmas favour pydensecrf, whose lattice then is small."""
    label = create_regions((448, 448), 10, 0.2, seed=1)
    for feature_sigma, sigma in ((1, 2), (1, 4), (4, 2), (4, 4)):
        kernels, transform = create_slide_crf(label, sigma, feature_sigma)
        name = f"grid, sigma {sigma}, feature sigma {feature_sigma}"
        yield from peer.compare_results(
            name, label, simulate_probabilities(label), kernels, 30, {"SlideCRF": transform}
        )
    yield from peer.compare_results(f"{name}, 3 classes", label, simulate_probabilities(label, 3), kernels, 30, {})


def compare_image(peer: Peer) -> Iterator[Row]:
    """A real image at 512 px, with a narrow smoothing kernel and a wide bilateral one."""
    directory = get_data_directory() / "segmentation" / "ecssd"
    path = min((directory / "images").iterdir())
    rgb = np.array(Image.open(path).convert("RGB").resize((512, 512))).transpose(2, 0, 1)
    label = (
        np.array(Image.open(directory / "ground_truth_mask" / f"{path.stem}.png").convert("L").resize((512, 512))) > 127
    )
    kernels = [GaussianKernel(3, 3), GaussianKernel(10, 80, rgb, 13)]
    for classes, iterations in ((2, 5), (2, 30), (21, 5)):
        prior = simulate_probabilities(label, classes)
        transform = partial(ApplyDenseCRF(3, 3, 10, 80, 13, standardize=False, iterations=iterations), prior, rgb)
        name = f"image, {classes} classes, {iterations} iterations"
        yield from peer.compare_results(name, label, prior, kernels, iterations, {"ApplyDenseCRF": transform})


def compare_solvers() -> Iterator[Row]:
    """The KL divergence, less its constant, after some steps on the grid problem."""
    label = create_regions((448, 448), 10, 0.2, seed=1)
    for solver in ("standard", "proximal"):
        trace = dense_crf_trace(simulate_probabilities(label), create_slide_crf(label, 2)[0], solver=solver)[1]
        yield {"solver": solver, **{f"step {step}": round(trace[step]) for step in (0, 1, 2, 5, 10, 30)}}


def measure_scaling() -> Iterator[Row]:
    """Measure large grids. Memory is the process's peak so far, so this part runs first, in ascending problem size."""

    def measure_job(name: str, job: Callable[[], object]) -> Row:
        start = time.perf_counter()
        job()
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {"problem": name, "s": seconds, "peak MB": peak // (2**20 if sys.platform == "darwin" else 2**10)}

    label = create_regions((800, 1600), 10, 0.2, seed=1)
    tumor, low, high = (
        simulate_probabilities(label)[1],
        simulate_descriptors(label, 8, 1.5),
        simulate_descriptors(label, 6, 2.5),
    )
    yield measure_job("loading, on 64 x 64", partial(SlideCRF(), tumor[:64, :64], np.ones((64, 64)), low[:, :64, :64]))
    for fraction in (0.1, 0.99):
        tissue = create_regions(label.shape, 60, fraction, seed=2)
        yield measure_job(f"SlideCRF, 800 x 1600, {fraction:.0%} tissue", partial(SlideCRF(), tumor, tissue, low, high))
    label = create_regions((160, 160, 160), 6, 0.2, seed=1)
    prior, scan = simulate_probabilities(label), simulate_descriptors(label, 1, 4)
    for sigma in (3, 1):
        yield measure_job(
            f"ApplyDenseCRF, 160^3, sigma {sigma}", partial(ApplyDenseCRF(appearance_sigma=sigma), prior, scan)
        )


def main(arguments: list[str]) -> None:
    standalone = {"scale": measure_scaling, "solvers": compare_solvers}
    comparisons = {"grid": compare_grid, "image": compare_image}
    parts = [*standalone, *comparisons]
    parser = argparse.ArgumentParser("python -m benchmarks crf_speed", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    for name, part in standalone.items():
        if name in options.parts:
            print_table(list(part()))
            print()
    if compared := [part for name, part in comparisons.items() if name in options.parts]:
        if not os.environ.get("MONAI_EXT_PEERS"):
            sys.exit("Set MONAI_EXT_PEERS to the python of an environment that has benchmarks/requirements.txt.")
        command = [os.environ["MONAI_EXT_PEERS"], Path(__file__).with_name("_crf_peer.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with tempfile.TemporaryDirectory() as temporary_directory, subprocess.Popen(command, **pipes) as process:
            peer = Peer(process, Path(temporary_directory), options.repeats)
            print_table([row for part in compared for row in part(peer)])
