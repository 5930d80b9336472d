"""Measure the wall time and peak memory of the whole `monai-ext infer` command on a dense STL."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trimesh

from benchmarks import _teeth_data as data
from benchmarks._harness import print_table
from monai_ext.bundle import find_bundle, open_workflow
from monai_ext.bundle.running import list_preset_files
from monai_ext.bundle.weights import load_network, save_tensors
from monai_ext.data import write_json

BUNDLE = "teeth_instance_segmentation"


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("teeth_speed", description=__doc__)
    parser.add_argument("run", type=Path, help=f"a run of {BUNDLE} on 3D-IOSSeg")
    parser.add_argument("--semantic", type=Path, help="a run of the semantic model to time too")
    parser.add_argument(
        "--timeout-factor",
        type=float,
        default=6,
        help="timeout for `paper`, as a multiple of the default's time; 0 skips it",
    )
    options = parser.parse_args(arguments)
    jaw, rows = data.read_validation_jaws(options.run)[1], []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, counts = Path(temporary_directory), {}
        for size in (8_000, 180_000, 1_000_000):
            mesh = next(data.randomize_poses([data.subdivide_jaw(jaw, size)]))[1]
            trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).export(directory / f"{size}.stl")
            counts[size] = len(mesh.vertices)
        jobs = [("Default", options.run, size) for size in counts]
        jobs += [("Semantic default", options.semantic, 180_000)] * bool(options.semantic)
        for name, run, size in jobs:
            rows.append({"Model": name, "Points": counts[size], **_measure_inference(run, directory / f"{size}.stl")})
            print(rows[-1], file=sys.stderr, flush=True)
        if options.timeout_factor:
            paper, timeout = (
                _write_untrained_paper_bundle(options.run, directory / "paper"),
                options.timeout_factor * rows[1]["Seconds"],
            )
            rows.append(
                {
                    "Model": "paper, at least",
                    "Points": counts[180_000],
                    **_measure_inference(paper, directory / "180000.stl", timeout),
                }
            )
    print_table(rows)


def _write_untrained_paper_bundle(run: Path, directory: Path) -> Path:
    """Write the `paper` preset to `directory`, untrained except for the pose network of `run`.

    It rejects every anchor, so it regresses no box and predicts no mask: its time is a lower bound.
    """
    shutil.copytree(find_bundle(BUNDLE), directory)
    workflow = open_workflow(BUNDLE, "inference", {"inferer#min_iou": [1, 1]}, list_preset_files(BUNDLE, "paper"))
    config = workflow.parser.get()
    write_json(directory / "configs" / "inference.json", {key: config[key] for key in config if key != "_meta_"})
    network = workflow.parser.get_parsed_content("network_def")
    network.pose = load_network(run).pose
    save_tensors(network.state_dict(), directory / "models" / "model.pt")
    return directory


def _measure_inference(run: Path, scan: Path, timeout: float = 3600) -> dict[str, float]:
    # A child of this process would inherit its peak memory, so a small launcher process starts the command.
    command = [sys.executable, "-m", "monai_ext.cli", "infer", run, scan, "-o", tempfile.mkdtemp(dir=scan.parent)]
    launcher = (
        "import contextlib, resource, subprocess, sys\n"
        f"with contextlib.suppress(subprocess.TimeoutExpired):\n"
        f"    subprocess.run(sys.argv[1:], check=True, timeout={timeout})\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    completed = subprocess.run(
        [sys.executable, "-c", launcher, *map(os.fspath, command)], stdout=subprocess.PIPE, check=True
    )
    return {"Seconds": time.perf_counter() - start, "Peak memory, GB": int(completed.stdout.split()[-1]) * 1024 / 1e9}
