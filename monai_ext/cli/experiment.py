"""The ``experiment`` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from monai_ext.cli.bundles import Data, Device, Minutes, Output, Overrides, Resume, build_settings


def handle_experiment(
    name: Annotated[str, typer.Argument(help="An experiment from 'monai-ext list', or a JSON file of variants.")],
    data: Data,
    output: Output,
    seeds: Annotated[int, typer.Option(help="The number of seeds with which each variant is trained.")] = 3,
    folds: Annotated[int | None, typer.Option(help="Cross-validation folds; 1 uses a single split.")] = None,
    variants: Annotated[list[str] | None, typer.Option("--variant", help="Train only these variants.")] = None,
    pretraining: Annotated[
        list[Path] | None, typer.Option("--pretrain", metavar="DATA", help="Also pretrain each variant on this data.")
    ] = None,
    preset: Annotated[str | None, typer.Option(help="The preset of the variants that name none.")] = None,
    minutes: Minutes = None,
    resume: Resume = False,
    device: Device = None,
    overrides: Overrides = None,
) -> None:
    """Train several variants of a bundle with several seeds, and compare their held-out scores."""
    from monai_ext.apps import find_experiment
    from monai_ext.bundle import run_experiment
    from monai_ext.visualize.report import format_number

    experiment = find_experiment(name)
    experiment = experiment.select_variants(variants or list(experiment.variants)).apply_preset(preset)
    if folds is not None:
        experiment = replace(experiment, folds=None if folds == 1 else folds)
    settings = build_settings(overrides, device=device, minutes=minutes, resume=resume)
    results = run_experiment(experiment, data, output, seeds, pretraining or (), settings)
    print(f"{experiment.title}: {' '.join(results['notes'])}")
    for variant in results["variants"]:
        print(
            "{variant}: {parameters:,} parameters, {steps:,} steps in {seconds:,} s".format(**variant)
            + (f", leveled off in {variant['leveled_off']} runs" if variant["leveled_off"] else "")
        )
        for row in results["statistics"]:
            if row["variant"] == variant["variant"]:
                mean, sd, difference = (format_number(row[key]) for key in ("mean", "sd", "difference"))
                print(f"  {row['score']:<26}{mean:>7}  (SD {sd}, difference {difference})")
    print(f"Report: {(output / 'report.html').absolute()}")
