"""Ablations by short trainings, scored on phantoms with masks or on the test split of ``--data``.

``gaps`` varies the distance between the FCN's slices, ``shared`` compares the CNN's shared and independent filters,
``update`` trains the CNN with and without its update phase, and ``paper`` trains both FCNs for an equal time.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._harness import print_table
from benchmarks._needle_training import train_in_memory
from monai_ext.bundle import parse_settings
from monai_ext.data import read_needle_cases
from monai_ext.metrics import NeedleScoring, to_table
from monai_ext.phantoms import write_needle_phantoms

STACKS = (1, 0.5), (3, 4.0), (3, 2.0), (3, 1.0), (9, 0.5)
SCORES = ("network_recall", "network_precision", "network_f1", "f1", "found")
# The bundle of each study, and the settings of its variants.
STUDIES: dict[str, tuple[str, dict[str, dict[str, Any]]]] = {
    "gaps": ("fcn", {f"{count} slices, {gap} mm": {"slices": count, "slice_gap": gap} for count, gap in STACKS}),
    "shared": ("triplanar", {"SharedCNN": {}, "IndepCNN": {"network_def#shared": False}}),
    "update": ("triplanar", {"with": {"harvested_fraction": 0.3}, "without": {"harvested_fraction": 0.0}}),
    # VGG-19 uses the coarser of the thesis's two spacings, which is the finest spacing of the phantoms.
    "paper": ("fcn", {"default": {}, "paper": {"spacing": 0.36}}),
}


def main(arguments: list[str]) -> None:
    """Print each variant's mean and standard deviation over the seeds."""
    parser = argparse.ArgumentParser("needle_variants", description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--steps", type=int, default=300, help="training steps per variant")
    parser.add_argument("--minutes", type=float, default=0.7, help="training minutes per network of the paper study")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--count", type=int, default=12, help="test phantoms")
    parser.add_argument("--data", type=Path, help="a data list with masks and a test split, instead of the phantoms")
    parser.add_argument("--preset")
    parser.add_argument("--set", action="append", default=[], metavar="ID=VALUE", help="training setting")
    options = parser.parse_args(arguments)
    (method, variants), rows = STUDIES[options.study], []
    length = (
        {"minutes": options.minutes} if options.study == "paper" else {"epochs": 1, "steps_per_epoch": options.steps}
    )
    with tempfile.TemporaryDirectory() as temporary_dir:
        if data := options.data:
            settings, cases = length, [case for case in read_needle_cases(data) if case.get("split") == "test"]
        else:
            data = write_needle_phantoms(Path(temporary_dir, "train"), 20)
            cases = read_needle_cases(write_needle_phantoms(Path(temporary_dir, "test"), options.count, seed=1))
            settings = length | {"beam_axis": 1, "phantom_backgrounds": 4, "warped_backgrounds": 0}
        if not cases:
            parser.error("--data has no case whose split is test")
        for name, variant in variants.items():
            preset, scores = name if options.study == "paper" else options.preset, []
            for seed in options.seeds:
                overrides = settings | variant | parse_settings(options.set) | {"seed": seed}
                evaluator, step_count = train_in_memory(method, data, preset, overrides)
                scoring = NeedleScoring(overrides.get("beam_axis"))
                scores.append(scoring.summary(to_table([scoring.case(evaluator.process(case)) for case in cases])))
            table = to_table(scores)
            statistics = {score: f"{np.mean(table[score]):.3f} ± {np.std(table[score]):.3f}" for score in SCORES}
            rows.append({"Variant": name, "Steps": step_count, **statistics})
    print_table(rows)
