"""Score a run trained on 3D-IOSSeg on its validation patients and on other scanners, in random poses."""

import argparse
import re
import tempfile
from pathlib import Path

from benchmarks import _teeth_data as data
from benchmarks._harness import print_table
from monai_ext.bundle import evaluate_bundle
from monai_ext.data import Mesh

SCORES = ("tooth_iou", "boundary_iou", "identification", "miou", "jaw_accuracy", "false_teeth")


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("teeth_accuracy", description=__doc__)
    parser.add_argument(
        "run", type=Path, help="the output of: monai-ext train BUNDLE $MONAI_EXT_DATA/dental/iosseg -o RUN"
    )
    parser.add_argument("--dense", type=int, default=6, help="the number of jaws to subdivide")
    parser.add_argument("--only", default="", help="a regular expression for the rows to score")
    parser.add_argument("--crease-weight", type=float, help="overrides the run's crease_weight")
    parser.add_argument("--keep", type=Path, help="a new directory for the files and reports")
    options = parser.parse_args(arguments)
    held_out = data.read_validation_jaws(options.run)
    subset = held_out[: options.dense]
    datasets = {
        "Validation patients": held_out,
        "Their half arches": (data.crop_half_arch(jaw, (-1) ** (index // 2)) for index, jaw in enumerate(held_out)),
        "Cut 3 mm past the midline": (
            data.cut_past_midline(jaw, (-1) ** (index // 2)) for index, jaw in enumerate(held_out)
        ),
        "Their premolars and molars of one side": (
            data.crop_half_arch(jaw, (-1) ** (index // 2), 20) for index, jaw in enumerate(held_out)
        ),
        "Their vertices alone": ((name, Mesh(mesh.vertices), labels) for name, mesh, labels in held_out),
        **{
            f"Scaled by {factor}": [
                (name, Mesh(factor * mesh.vertices, mesh.faces), labels) for name, mesh, labels in held_out
            ]
            for factor in (0.88, 1.12)
        },
        "The first few": subset,
        "The first few, subdivided to 200k points": (data.subdivide_jaw(jaw, 180_000) for jaw in subset),
        **data.read_external_datasets(),
    }
    settings = {"subset": "all"} | ({} if options.crease_weight is None else {"crease_weight": options.crease_weight})
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, (name, jaws) in enumerate(datasets.items()):
            if re.search(options.only, name):
                directory = Path(options.keep or temporary_directory, str(index))
                cases = data.write_jaws(directory, data.randomize_poses(jaws))
                results = evaluate_bundle(options.run, cases, directory / "report", settings)
                scores = {score: results["scores"][score] for score in SCORES}
                rows.append({"Jaws": name, "Count": len(results["cases"]), **scores})
    print_table(rows)
