"""Compare with pyimzML, SciPy and scikit-learn: ``[files|ions|parts [WORD...]|memory [--gigabytes 10]]``."""

import argparse
import logging
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import tifffile
import torch
from monai.transforms import Compose

from benchmarks._harness import print_table, run_in_new_process, time_interleaved
from benchmarks._spectra_parts import create_reading_jobs, time_parts
from monai_ext.apps import export_anndata, segment_sections, write_ion_images
from monai_ext.bundle import infer_bundle, load_weights, open_workflow, train_bundle
from monai_ext.data import read_ion_intensities, to_pixel_map, write_imzml
from monai_ext.phantoms import maldi_phantom, write_maldi_phantoms

BUNDLE = "msi_tumor_classification"
WIDTH, PEER_BATCH = 200, 128
ION_MZ, ION_TOLERANCE, PEER_IMAGES = np.linspace(750, 3100, 100), 1.0, 3


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("spectra_speed", description=__doc__)
    parser.add_argument("part", nargs="?", choices=("files", "ions", "parts", "memory"), default="files")
    parser.add_argument("words", nargs="*", help="time only the parts whose titles contain one of these words")
    parser.add_argument("--gigabytes", type=float, default=10, help="size of the .ibd in the memory benchmark")
    options = parser.parse_args(arguments)
    logging.getLogger("monai_ext").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        if options.part == "parts":
            print_table(time_parts(directory, options.words))
            return
        if options.part == "ions":
            print_table(_time_ion_images(directory))
            return
        data = write_maldi_phantoms(directory / "data", patients=3, size=(4, 4))
        for preset in ["default"] if options.part == "memory" else ["default", "isotopenet"]:
            train_bundle(BUNDLE, data, directory / preset, preset, {"epochs": 1, "steps_per_epoch": 2, "batch_size": 4})
        print_table(
            _measure_memory(directory, options.gigabytes) if options.part == "memory" else _time_files(directory)
        )


def _write_section(path: Path, count: int, bins: int = 27_286, mode: str = "continuous", ours: bool = False) -> Path:
    """Write a section with pyimzML's writer (2.3 kB of XML per spectrum) or, with `ours`, with ours (half as much)."""
    section = maldi_phantom(bins=bins)
    coordinates = np.column_stack(np.divmod(np.arange(count), WIDTH)[::-1]) + 1
    spectra = ((section.mz, spectrum) for spectrum in islice(cycle(section.intensities), count))
    if ours:
        write_imzml(path, spectra, coordinates, mode == "continuous")
        return path
    from pyimzml.ImzMLWriter import ImzMLWriter

    with ImzMLWriter(str(path), mode=mode) as file:
        for spectrum, position in zip(spectra, coordinates.tolist(), strict=True):
            file.addSpectrum(*spectrum, tuple(position))
    return path


def _time_files(directory: Path) -> list[dict]:
    from pyimzml.ImzMLParser import ImzMLParser

    def create_inference_jobs(path: Path, run: Path, validate: bool = False) -> dict[str, Callable]:
        workflow = open_workflow(run, "inference")
        workflow.initialize()
        network, prepare = workflow.network_def, Compose(workflow.parser.get_parsed_content("steps"))
        load_weights(network, run)

        def run_ours() -> None:
            shutil.rmtree(directory / "out", ignore_errors=True)
            path.touch()  # invalidates the cache of open files
            infer_bundle(run, [path], directory / "out", {"recalibrate": validate, "reject": validate})

        @torch.no_grad()
        def run_peer() -> None:
            with ImzMLParser(str(path)) as file:
                coordinates = np.array(file.coordinates)
                grid = np.full((2, *coordinates.max(0)[1::-1]), np.nan, np.float32)
                for batch in np.split(np.arange(len(coordinates)), range(PEER_BATCH, len(coordinates), PEER_BATCH)):
                    spectra = torch.from_numpy(np.stack([file.getspectrum(index)[1] for index in batch]))
                    grid[:, coordinates[batch, 1] - 1, coordinates[batch, 0] - 1] = (
                        network(prepare(spectra)[:, None]).softmax(1).T
                    )
            tifffile.imwrite(directory / "peer.tif", grid, photometric="minisblack")

        return {"ours": run_ours, "peer": run_peer}

    full, lean = (_write_section(directory / f"full_{ours}.imzML", 20_000, ours=ours) for ours in (False, True))
    small = _write_section(directory / "small.imzML", 256)
    processed = _write_section(directory / "processed.imzML", 20_000, 2_000, "processed")
    jobs = {
        "Open and read 20,000 spectra": create_reading_jobs(full),
        "Open and read 20,000 processed spectra of 2,000 points": create_reading_jobs(processed),
        "Open and read 20,000 spectra, lean XML": create_reading_jobs(lean),
        "imzML to map, 20,000 spectra, default": create_inference_jobs(full, directory / "default"),
        "imzML to map, 20,000 spectra, default, lean XML": create_inference_jobs(lean, directory / "default"),
        "The same with recalibration and rejection, which the peer lacks": create_inference_jobs(
            lean, directory / "default", True
        ),
        "imzML to map, 256 spectra, `isotopenet`": create_inference_jobs(small, directory / "isotopenet"),
    }
    rows = []
    for title, pair in jobs.items():
        ours, peer = time_interleaved(pair, 2).values()
        if "map" in title:
            maps = [tifffile.imread(path) for path in (*directory.glob("out/*_prob.tif"), directory / "peer.tif")]
            np.testing.assert_allclose(*maps, atol=1e-4)
        rows.append({"Job": title, "Ours, s": ours, "pyimzML, s": peer, "Times faster": peer / ours})
    return rows


def _time_ion_images(directory: Path) -> list[dict]:
    """Time 100 images from open files. Each of pyimzML's images is a separate pass, so three are timed and scaled."""
    from pyimzml.ImzMLParser import ImzMLParser, getionimage

    rows = []
    for mode, bins in (("continuous", 27_286), ("processed", 2_000)):
        path = _write_section(directory / f"{mode}.imzML", 20_000, bins, mode, ours=True)
        with ImzMLParser(str(path)) as file:
            coordinates = np.array(file.coordinates)
            jobs = {
                "ours": partial(_read_ion_images, path, coordinates),
                "peer": lambda: [getionimage(file, mz, ION_TOLERANCE) for mz in ION_MZ[:PEER_IMAGES]],
            }
            np.testing.assert_allclose(jobs["ours"]()[:PEER_IMAGES], jobs["peer"](), rtol=1e-5)
            ours, peer = time_interleaved(jobs, 2).values()
        peer *= len(ION_MZ) / PEER_IMAGES
        title = f"100 ion images of 20,000 {mode} spectra of {bins:,} points"
        rows.append({"Job": title, "Ours, s": ours, "pyimzML, s": peer, "Times faster": peer / ours})
    return rows


def _read_ion_images(path: Path, coordinates: np.ndarray) -> np.ndarray:
    return to_pixel_map(read_ion_intensities(path, ION_MZ, dalton=ION_TOLERANCE), coordinates)


def _measure_memory(directory: Path, gigabytes: float) -> list[dict]:
    count = round(gigabytes * 1e9 / (4 * 27_286))
    if shutil.disk_usage(directory).free < 1.2e9 * gigabytes:
        raise SystemExit(f"{directory} has insufficient disk space for {gigabytes} GB")
    path = _write_section(directory / "large.imzML", count, ours=True)
    jobs = {
        "infer": (infer_bundle, directory / "default", [path], directory / "out"),
        "msi images": (write_ion_images, path, directory / "images", ION_MZ.tolist(), 200),
        "msi segment": (segment_sections, path, directory / "segments"),
        "msi export": (export_anndata, path, directory / "peaks.h5ad"),
    }
    return [{"Job": f"`{name}`", "Spectra": count, **run_in_new_process(*call)[1]} for name, call in jobs.items()]
