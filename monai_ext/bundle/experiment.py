"""Train several variants of a bundle with several seeds, and compare their held-out scores."""

import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from monai_ext.bundle.crossval import cross_validate
from monai_ext.bundle.experiment_record import record_variants
from monai_ext.bundle.experiment_report import write_experiment_results
from monai_ext.bundle.identity import identify_case_contents
from monai_ext.bundle.location import find_bundle, format_suggestion, read_json
from monai_ext.bundle.results import RESULT_FILES
from monai_ext.bundle.run_directory import INVOCATION_IDS
from monai_ext.bundle.running import (
    Settings,
    evaluate_bundle,
    list_preset_files,
    open_workflow,
    train_bundle,
    unwrap_input_errors,
)
from monai_ext.bundle.split_record import find_patients_among
from monai_ext.data import InputError, claim_folder, refuse_to_overwrite
from monai_ext.metrics.convergence import has_leveled_off
from monai_ext.utils.distributed import barrier, get_process_rank
from monai_ext.utils.files import StrPath

__all__ = ["Experiment", "Variant", "run_experiment"]

logger = logging.getLogger(__name__)
DEFAULT_SCORE_COUNT = 3
PRETRAINED_SUFFIX = "_pretrained"
_SHARED_IDS = ("seed", "split_seed", "fold", "group_by")  # the runs are paired by them
_BIAS_TEXT = "optimistically biased"  # in the notes of `held_out_cases`


@dataclass(frozen=True)
class Variant:
    """One row of an experiment.

    Attributes:
        preset: see `train_bundle`.
        settings: config overrides, which take precedence over those given to `run_experiment`.
        bundle: a bundle of the same task that replaces the experiment's.
    """

    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    bundle: StrPath | None = None


@dataclass(frozen=True)
class Experiment:
    """Variants of one bundle that are trained and scored on the same patients.

    Attributes:
        bundle: the name of a built-in bundle, or a bundle directory.
        variants: the variants by name. The first is the baseline of the differences.
        title: the heading of the report.
        scores: the names of the scores to compare, the primary one first. By default the bundle's first three.
        folds: the number of cross-validation folds, or None for the bundle's single split.
    """

    bundle: StrPath
    variants: Mapping[str, Variant]
    title: str = "Experiment"
    scores: Sequence[str] = ()
    folds: int | None = None

    @classmethod
    def read_file(cls, path: StrPath) -> Self:
        """Read a JSON file with the fields of this class, in which each variant has the fields of `Variant`."""
        content = read_json(Path(path))
        try:
            variants = {name: Variant(**fields) for name, fields in content["variants"].items()}
            variants = {name: replace(item, settings=dict(item.settings)) for name, item in variants.items()}
            return cls(**content | {"variants": variants})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f'{path}: expected {{"bundle": NAME, "variants": {{NAME: {{"preset": NAME, "settings": {{...}}}}}}}}, '
                f"and optionally title, scores and folds; got {type(error).__name__}: {error}"
            ) from error

    def select_variants(self, names: Sequence[str]) -> Self:
        """Return this experiment with only the variants in `names`, in that order."""
        for name in names:
            if name not in self.variants:
                raise InputError(f"the experiment has no variant '{name}'{format_suggestion(name, self.variants)}")
        return replace(self, variants={name: self.variants[name] for name in names})

    def apply_preset(self, preset: str | None) -> Self:
        """Return this experiment with `preset` in each variant that names none."""
        variants = {name: replace(item, preset=item.preset or preset) for name, item in self.variants.items()}
        return replace(self, variants=variants)

    def get_bundle(self, variant: Variant) -> StrPath:
        """Return the bundle that `variant` trains."""
        return variant.bundle or self.bundle


@unwrap_input_errors()
def run_experiment(
    experiment: Experiment,
    data: StrPath,
    output: StrPath,
    seeds: int = 3,
    pretraining: Sequence[StrPath] = (),
    settings: Settings = None,
) -> dict[str, Any]:
    """Train each variant with each seed in `output`, write the report, and return its ``metrics.json``.

    Cases marked ``test`` are scored, and validation then selects the weights. Without such cases, or with folds, the
    validation patients are scored with the last weights. The seed never changes the split.

    Args:
        experiment: the bundle and its variants.
        data: a data list or a data directory.
        output: directory for the report and for the runs, which are in ``VARIANT/seed_N``.
        seeds: the number of seeds, counted from the setting ``seed``.
        pretraining: data of other patients. Each variant is also trained on these in turn and then on `data`, as
            ``VARIANT_pretrained``.
        settings: config overrides for every run. With ``resume``, finished runs are kept and the unfinished run
            continues; the other settings and the variants' definitions must then be the original ones.
    """
    settings = dict(settings or {})
    _check_field_types(experiment)
    _check_experiment(experiment, seeds, data, pretraining)
    configs = [_parse_config(experiment, variant, data, settings) for variant in experiment.variants.values()]
    _check_runs_are_paired(list(experiment.variants), configs)
    first_seed = configs[0]["seed"]
    cases = configs[0].get_parsed_content("cases") if pretraining or not experiment.folds else ()
    has_test_cases = not experiment.folds and any(case.get("split") == "test" for case in cases)
    for source in pretraining:
        source_config = _parse_config(experiment, next(iter(experiment.variants.values())), source, settings)
        _check_pretraining_patients(source, source_config.get_parsed_content("cases"), cases)
    settings = {"select": has_test_cases, **settings}
    sources_by_suffix: dict[str, Sequence[StrPath]] = {"": ()}
    if pretraining:
        sources_by_suffix[PRETRAINED_SUFFIX] = pretraining
    jobs = [
        (name + suffix, variant, sources)
        for suffix, sources in sources_by_suffix.items()
        for name, variant in experiment.variants.items()
    ]
    rows: list[dict[str, Any]] = []
    notes: list[str] = []
    bias_notes: list[str] = []
    score_names = list(experiment.scores)
    with claim_folder(output):
        if not settings.get("resume"):
            output_paths = [Path(output, name) for name in (*(job[0] for job in jobs), *RESULT_FILES)]
            refuse_to_overwrite(output_paths, "choose another output directory, or add --resume to continue")
            barrier()  # otherwise a slower rank would reject the first run of a faster rank as existing output
        definitions = {name: _define_job(experiment, variant, sources, settings) for name, variant, sources in jobs}
        record_variants(Path(output), definitions)
        for seed in range(first_seed, first_seed + seeds):
            for name, variant, sources in jobs:
                logger.info("Variant %s, seed %d.", name, seed)
                run, run_settings = Path(output, name, f"seed_{seed}"), {**settings, **variant.settings, "seed": seed}
                for index, source in enumerate(sources, 1):
                    initial_run = run.with_name(f"{run.name}_pretraining_{index}")
                    train_bundle(experiment.get_bundle(variant), source, initial_run, variant.preset, run_settings)
                    run_settings["init"] = initial_run
                results = _train_variant(experiment, variant, data, run, run_settings, has_test_cases)
                score_names = score_names or list(results["scores"])[:DEFAULT_SCORE_COUNT]
                notes = [note for note in notes if note in results["notes"]] if rows else results["notes"]
                bias_notes += [f"{name}: {note}" for note in results["notes"] if _BIAS_TEXT in note]
                for fold, scores in enumerate(results["folds"] if experiment.folds else [results["scores"]], 1):
                    row = {"variant": name, "seed": seed} | ({"fold": fold} if experiment.folds else {})
                    row |= {score: scores[score] for score in score_names if score in scores}
                    rows.append(row | _describe_training(run / f"fold_{fold}" if experiment.folds else run))
                if not any(score in rows[-1] for score in score_names):
                    raise InputError(f"{data}: gives none of the scores {score_names}, only {list(results['scores'])}")
        notes = [*(note for note in notes if _BIAS_TEXT not in note), *dict.fromkeys(bias_notes)]
        if missing_names := [score for score in score_names if not any(score in row for row in rows)]:
            notes.append(f"No run has these scores: {', '.join(missing_names)}.")
        score_names = [score for score in score_names if score not in missing_names]
        return write_experiment_results(output, experiment.title, rows, score_names, notes)


def _check_field_types(experiment: Experiment) -> None:
    if experiment.folds is not None and (not isinstance(experiment.folds, int) or experiment.folds < 2):
        raise InputError(f"folds must be an integer of at least 2, or omitted, got {experiment.folds!r}")
    scores = experiment.scores
    if isinstance(scores, str) or not isinstance(scores, Sequence) or not all(isinstance(name, str) for name in scores):
        raise InputError(f'scores must be a list of names, such as ["dice"], got {scores!r}')
    for name, variant in experiment.variants.items():
        for key, value in {"bundle": experiment.get_bundle(variant), "preset": variant.preset or "default"}.items():
            if not isinstance(value, str | os.PathLike):
                raise InputError(f"the {key} of the variant '{name}' must be a name or a path, got {value!r}")


def _check_experiment(experiment: Experiment, seeds: int, data: StrPath, pretraining: Sequence[StrPath]) -> None:
    if seeds < 1 or not experiment.variants:
        raise InputError(f"expected at least 1 seed and 1 variant, got {seeds} and {len(experiment.variants)}")
    for name in experiment.variants:
        if not re.fullmatch(r"\w[\w+-]*", name):
            raise InputError(f"a variant's name is a directory name, so it may have letters, digits and _+-: {name!r}")
    suffixes = ("", PRETRAINED_SUFFIX) if pretraining else ("",)
    directory_names = [(name + suffix).casefold() for name in experiment.variants for suffix in suffixes]
    if duplicates := [name for name in directory_names if directory_names.count(name) > 1]:
        raise InputError(f"two variants would share the directory '{duplicates[0]}'; rename one of them")
    for source in (data, *pretraining):
        if not Path(source).exists():
            raise InputError(f"{source}: no such file or directory")


def _check_runs_are_paired(names: Sequence[str], configs: Sequence[Any]) -> None:
    for name, config in zip(names, configs, strict=True):
        for key in _SHARED_IDS:
            if config.get(key) != configs[0].get(key):
                raise InputError(
                    f"all variants must have the same {key}, because their scores are paired; "
                    f"'{names[0]}' has {configs[0].get(key)!r} and '{name}' has {config.get(key)!r}"
                )


def _check_pretraining_patients(source: StrPath, source_cases: Sequence[dict], cases: Sequence[dict]) -> None:
    """Reject shared patients, whom a pretrained variant would not be validated or scored on, unlike the others."""
    entries = identify_case_contents([case for case in source_cases if case.get("split") != "test"])
    if patients := find_patients_among(cases, entries):
        raise InputError(
            f"{source}: has {len(patients)} of the experiment's patients, such as {min(patients)}; "
            "pretrain on other patients, so that all variants are scored on the same ones"
        )


def _define_job(
    experiment: Experiment, variant: Variant, sources: Sequence[StrPath], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what determines the runs of `variant`, except the data, which each run checks."""
    return {
        "bundle": find_bundle(experiment.get_bundle(variant)).name,
        "preset": variant.preset or "default",
        "folds": experiment.folds,
        "pretraining_count": len(sources),
        **settings,
        **variant.settings,
    }


def _parse_config(experiment: Experiment, variant: Variant, data: StrPath, settings: Mapping[str, Any]) -> Any:
    """Return the parser of a variant's train config. Invalid settings raise `InputError` before any training."""
    bundle = experiment.get_bundle(variant)
    settings = {**settings, **variant.settings, "dataset_dir": data, "bundle_root": find_bundle(bundle)}
    return open_workflow(bundle, "train", settings, list_preset_files(bundle, variant.preset)).parser


def _train_variant(
    experiment: Experiment, variant: Variant, data: StrPath, run: Path, settings: dict[str, Any], has_test_cases: bool
) -> dict[str, Any]:
    bundle = experiment.get_bundle(variant)
    if experiment.folds:
        return cross_validate(bundle, data, run, experiment.folds, 1, variant.preset, settings)
    results = train_bundle(bundle, data, run, variant.preset, settings)
    if not has_test_cases:
        return results
    if get_process_rank() == 0:
        shutil.rmtree(run / "test", ignore_errors=True)  # a resumed run may have new weights
    barrier()
    # A run does not store the settings that describe one invocation, such as the device.
    evaluation_ids = open_workflow(run, "evaluate").parser.get().keys() & INVOCATION_IDS
    return evaluate_bundle(run, data, run / "test", {key: settings[key] for key in evaluation_ids & settings.keys()})


def _describe_training(run: Path) -> dict[str, Any]:
    training = read_json(run / "training.json")
    network = open_workflow(run, "inference", {"device": "cpu"}).parser.get_parsed_content("network_def")
    return {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "steps": training["steps"],
        "seconds": training["seconds"],
        "leveled_off": has_leveled_off(training["history"]),
    }
