"""The commands that run bundles."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer

Bundle = Annotated[str, typer.Argument(help="The name of a built-in bundle, or a directory such as a training run.")]
Data = Annotated[Path, typer.Argument(help="A directory, a CSV or a Decathlon JSON.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The output directory.")]
Preset = Annotated[str | None, typer.Option(help="A name from 'monai-ext list', or a JSON file of config items.")]
Minutes = Annotated[float | None, typer.Option(help="Wall-clock budget of a training run, in minutes.")]
Init = Annotated[Path | None, typer.Option(metavar="RUN", help="Start from this run's weights.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue an interrupted job.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU if there is one.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="ID=VALUE", help="Override a config item.")]


def handle_list() -> None:
    """List the built-in bundles and experiments."""
    from monai_ext.apps import list_experiments
    from monai_ext.bundle import list_bundles, list_presets, read_metadata
    from monai_ext.bundle.location import WEIGHTS

    for name, root in list_bundles().items():
        weights = "included" if (root / WEIGHTS).is_file() else "none, train your own"
        print(f"{name}\n  {read_metadata(root)['task']}")
        print(f"  presets: {', '.join(['default', *list_presets(root)])}; weights: {weights}")
        if experiments := [key for key, experiment in list_experiments().items() if experiment.bundle == name]:
            print(f"  experiments: {', '.join(experiments)}")


def handle_demo(
    bundle: Bundle = "lesion_2d_segmentation",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default a new directory in demo/.")] = None,
    minutes: Minutes = None,
    device: Device = None,
    overrides: Overrides = None,
) -> None:
    """Generate phantom data, then train, infer, evaluate and write a report."""
    from monai_ext.bundle import find_bundle, run_demo

    output = output or _find_unused_path(Path("demo", find_bundle(bundle).name))
    results = run_demo(bundle, output, build_settings(overrides, device=device, minutes=minutes))
    _print_results(results, output / "evaluation", "held-out phantoms")


def handle_train(
    bundle: Bundle,
    data: Data,
    output: Output,
    preset: Preset = None,
    minutes: Minutes = None,
    init: Init = None,
    fold: Annotated[str | None, typer.Option(metavar="K/N", help="Validate on fold K of N, counted from 1.")] = None,
    resume: Resume = False,
    device: Device = None,
    overrides: Overrides = None,
) -> None:
    """Train on your data. The output directory becomes a standalone bundle."""
    from monai_ext.bundle import train_bundle

    settings = build_settings(overrides, device=device, minutes=minutes, init=init, fold=fold, resume=resume)
    _print_results(train_bundle(bundle, data, output, preset, settings), output / "validation", "validation patients")


def handle_infer(
    bundle: Bundle,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Files, directories or data lists.")],
    output: Output,
    ensemble: Annotated[list[Path] | None, typer.Option("--with", metavar="RUN", help="Average with this run.")] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Also write STEM_prob maps.")] = False,
    resume: Resume = False,
    device: Device = None,
    overrides: Overrides = None,
) -> None:
    """Write predictions."""
    from monai_ext.bundle import infer_bundle

    infer_bundle(
        bundle,
        inputs,
        output,
        build_settings(overrides, device=device, ensemble=ensemble, probabilities=probabilities, resume=resume),
    )
    print(f"Predictions: {output}")


def handle_evaluate(
    bundle: Bundle, data: Data, output: Output, device: Device = None, overrides: Overrides = None
) -> None:
    """Evaluate on labeled data, excluding the patients that the bundle was trained on."""
    from monai_ext.bundle import evaluate_bundle

    _print_results(evaluate_bundle(bundle, data, output, build_settings(overrides, device=device)), output)


def handle_compare(
    first: Annotated[str, typer.Argument(metavar="RUN", help="The baseline: a built-in bundle or a run.")],
    second: Annotated[str, typer.Argument(metavar="RUN", help="The run to compare with it.")],
    data: Data,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default a new directory named comparison.")
    ] = None,
    device: Device = None,
    overrides: Overrides = None,
) -> None:
    """Report the paired differences between two runs, on the patients that neither was trained on."""
    from monai_ext.bundle import compare_bundles
    from monai_ext.utils.distributed import gather_lists

    output = output or gather_lists([_find_unused_path(Path("comparison"))])[0]  # all ranks use rank 0's choice
    results = compare_bundles(first, second, data, output, build_settings(overrides, device=device))
    _print_results(results, output, "the same patients, second minus first")


def handle_crossval(
    bundle: Bundle,
    data: Data,
    output: Output,
    folds: Annotated[int | None, typer.Option(help="By default 5, or one per lab where labs are held out.")] = None,
    repeats: Annotated[int, typer.Option(help="The number of repetitions, each with a different split.")] = 1,
    preset: Preset = None,
    minutes: Minutes = None,
    init: Init = None,
    resume: Resume = False,
    device: Device = None,
    overrides: Overrides = None,
) -> None:
    """Train one run per fold and pool the held-out scores."""
    from monai_ext.bundle import cross_validate

    settings = build_settings(overrides, device=device, minutes=minutes, init=init, resume=resume)
    _print_results(cross_validate(bundle, data, output, folds, repeats, preset, settings), output, "held-out patients")


def _find_unused_path(path: Path) -> Path:
    numbered_paths = (path.with_name(f"{path.name}_{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered_paths) if not candidate.exists())


def build_settings(pairs: list[str] | None, **options: Any) -> dict[str, Any]:
    from monai_ext.bundle import choose_device, parse_settings

    explicit_options = {key: value for key, value in options.items() if value is not None and value is not False}
    settings = parse_settings(pairs or []) | explicit_options
    if "device" in settings:
        settings["device"] = str(choose_device(str(settings["device"])))
    return settings


def _print_results(results: dict[str, Any], report_directory: Path, subject: str = "") -> None:
    from monai_ext.visualize.report import format_number

    print(f"Scores{f' on {subject}' if subject else ''}: {' '.join(results['notes'])}")
    for name, value in results["scores"].items():
        interval = " to ".join(map(format_number, results["intervals"].get(name, ())))
        print(f"  {name:<26}{format_number(value):>7}" + (f"  (95%: {interval})" if interval else ""))
    print(f"Report: {(report_directory / 'report.html').absolute()}")
