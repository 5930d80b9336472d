"""Time and measure the reading of a 600-slice CT series against SimpleITK, and the writing of SEG and RTSTRUCT."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from pydicom.data import get_testdata_file

from benchmarks._harness import print_table, time_interleaved
from monai_ext.data import read_mask, read_scan
from monai_ext.data.class_table import ClassTable
from monai_ext.data.readers.dicom.headers import _read_cached_header
from monai_ext.data.writers.segmentation import FORMATS
from monai_ext.transforms import LoadScan

SLICE_COUNT = 600


def write_series(directory: Path) -> None:
    """Write slices of 512 x 512 pixels with the header of a real CT, which has 179 private attributes."""
    dataset = pydicom.dcmread(str(get_testdata_file("CT_small.dcm")))
    pixels = np.tile(dataset.pixel_array, (4, 4))
    dataset.Rows, dataset.Columns = pixels.shape
    for index in range(SLICE_COUNT):
        dataset.SOPInstanceUID, dataset.InstanceNumber = pydicom.uid.generate_uid(), index + 1
        dataset.ImagePositionPatient = [-158, -179, round(0.625 * index, 3)]
        dataset.PixelData = np.roll(pixels, index, axis=0).tobytes()
        dataset.save_as(directory / f"IM{index:04}")


def read_with_empty_cache(directory: Path) -> np.ndarray:
    _read_cached_header.cache_clear()
    return read_scan(directory).values[0].T


def read_with_itk(directory: Path) -> SimpleITK.Image:
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))


def measure_cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def print_reading_table(directory: Path) -> None:
    jobs = {"`read_scan`": partial(read_with_empty_cache, directory), "SimpleITK": partial(read_with_itk, directory)}
    seconds = time_interleaved(jobs, repeats=2)
    rows = [
        {"reader": name, "seconds": seconds[name], "CPU seconds": measure_cpu_seconds(job)}
        for name, job in jobs.items()
    ]
    tracemalloc.start()
    voxels = read_with_empty_cache(directory)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if not np.array_equal(voxels, SimpleITK.GetArrayFromImage(read_with_itk(directory))):
        raise SystemExit("read_scan and SimpleITK returned different voxels")
    rows[0] |= {
        "times faster": seconds["SimpleITK"] / seconds["`read_scan`"],
        "peak / volume": peak_bytes / voxels.nbytes,
    }
    print_table(rows)


def print_label_table(directory: Path, output_dir: Path) -> None:
    """Write and read a prediction of five nested ellipsoids."""
    scan, image = read_scan(directory), LoadScan()(directory)
    x, y, z = (axis.astype(np.float32) for axis in np.ogrid[-1:1:512j, -1:1:512j, -1 : 1 : SLICE_COUNT * 1j])
    classes = np.stack(
        [(6 - 10 * np.sqrt(plane**2 + y[0] ** 2 + z[0] ** 2)).clip(0, 5).astype(np.uint8) for plane in x]
    )
    table, rows = ClassTable(range(1, 6), ["background", *"abcde"]), []
    for name in ("dicom_seg", "rtstruct"):
        path = output_dir / f"{name}.dcm"
        write_seconds = measure_cpu_seconds(partial(FORMATS[name][1], path, classes, image, table))
        start = time.process_time()
        mask = read_mask(path, scan)
        rows.append({"format": name, "write, CPU seconds": write_seconds, "read": time.process_time() - start})
        rows[-1] |= {"MB": path.stat().st_size / 1e6, "equal": np.array_equal(mask, classes)}
    print_table(rows)


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temporary_dir:
        (directory := Path(temporary_dir, "series")).mkdir()
        write_series(directory)
        print_reading_table(directory)
        print_label_table(directory, Path(temporary_dir))
