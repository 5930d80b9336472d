"""Timing, table output and the data directory, shared by all benchmarks."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def get_data_directory() -> Path:
    """Return the directory of the real datasets, ``MONAI_EXT_DATA``."""
    if not os.environ.get("MONAI_EXT_DATA"):
        sys.exit("Set MONAI_EXT_DATA to the directory that contains the datasets.")
    return Path(os.environ["MONAI_EXT_DATA"])


def time_interleaved(jobs: Mapping[str, Callable[[], object]], repeats: int = 7) -> dict[str, float]:
    """Return the median seconds of each job. The jobs are interleaved, so that load changes affect all equally."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}  # the first round warms up


def run_in_new_process(*call: object) -> tuple[object, dict[str, float]]:
    """Run `call`, a function and its arguments, in a new process. Return its result, peak memory and CPU time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_call, *call).result()


def _measure_call(function: Callable, *inputs: object) -> tuple[object, dict[str, float]]:
    start = time.process_time()
    result = function(*inputs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return result, {"Peak memory, GB": peak, "CPU seconds": time.process_time() - start}


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print rows as a Markdown table."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for cells in [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]:
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |")


def print_growth(times: Mapping[str, Sequence[Mapping[str, float]]]) -> None:
    """Print the timings of each job, ``ours`` and any ``peer``, at the usual input size and at ten times that size."""
    rows = []
    for title, (usual, large) in times.items():
        rows.append({"job": title, "ms": 1000 * usual["ours"], "growth at 10x": large["ours"] / usual["ours"]})
        if "peer" in usual:
            speedups = [timings["peer"] / timings["ours"] for timings in (usual, large)]
            rows[-1] |= {"peer, ms": 1000 * usual["peer"], "times faster": speedups[0], "at 10x": speedups[1]}
        if "loader" in usual:
            rows[-1]["in a DataLoader, ms"] = 1000 * usual["loader"]
    print_table(rows)
