"""Cross-validate a bundle, with folds grouped by patient or by lab."""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.bundle.ensemble_bundle import check_bundle_paths, write_ensemble_bundle
from monai_ext.bundle.location import find_bundle, find_source_bundle, read_extension_metadata, read_metadata
from monai_ext.bundle.results import RESULT_FILES, write_results
from monai_ext.bundle.running import Settings, list_preset_files, open_workflow, train_bundle, unwrap_input_errors
from monai_ext.bundle.settings import escape_config
from monai_ext.bundle.split_record import check_patients_held_out
from monai_ext.data import InputError, claim_folder, group_cases, refuse_to_overwrite
from monai_ext.metrics import to_table
from monai_ext.utils.distributed import barrier, get_process_rank
from monai_ext.utils.files import StrPath

__all__ = ["cross_validate"]

logger = logging.getLogger(__name__)


@unwrap_input_errors()
def cross_validate(
    bundle: StrPath,
    data: StrPath,
    output: StrPath,
    folds: int | None = None,
    repeats: int = 1,
    preset: str | None = None,
    settings: Settings = None,
) -> dict[str, Any]:
    """Train one run per fold in `output`, pool the held-out scores, and return the pooled ``metrics.json``.

    A held-out fold is not used for model selection: each run keeps its last weights and its configured postprocessing.

    Args:
        bundle: the name of a built-in bundle, or a bundle directory.
        data: a data list or a data directory.
        output: directory for the runs and the report. It becomes a bundle that predicts with the ensemble of the runs.
        folds: the number of folds. By default 5, or one per lab if the bundle groups by lab.
        repeats: the number of repetitions, each with a different split seed.
        preset: see `train_bundle`.
        settings: config overrides for every run. With ``resume``, finished folds are kept and the unfinished fold
            continues.
    """
    settings = {"select": False, **(settings or {})}
    if repeats < 1 or (folds is not None and folds < 2):
        raise InputError(f"folds must be at least 2 and repeats at least 1, got folds={folds} and repeats={repeats}")
    train_settings = {**settings, "dataset_dir": data, "bundle_root": find_bundle(bundle)}
    config = open_workflow(bundle, "train", train_settings, list_preset_files(bundle, preset)).parser
    init, by_lab = config.get_parsed_content("init"), folds is None and config["group_by"] == "lab"
    cases = (
        [case for case in config.get_parsed_content("cases") if case.get("split") != "test"] if init or by_lab else []
    )
    if initial_bundle := find_source_bundle(init):
        check_patients_held_out(cases, initial_bundle)
    if by_lab and (folds := len(set(group_cases(cases, "lab")))) < 2:
        raise InputError(f"{data}: leave-one-lab-out requires 2 labs with no patient in common, got {folds}")
    folds = folds or 5
    runs = {
        (repeat, fold): Path(output, f"repeat_{repeat}_" * (repeats > 1) + f"fold_{fold}")
        for repeat in range(1, repeats + 1)
        for fold in range(1, folds + 1)
    }
    rows, fold_rows = [], []
    # Where the preprocessing does not depend on the fold, it is computed once.
    has_shared_cache = read_extension_metadata(bundle).get("folds_share_cache") and not config["cache_dir"]
    if has_shared_cache:
        settings["cache_dir"] = Path(output, ".cache")
    with claim_folder(output):
        check_bundle_paths(Path(output))
        if not settings.get("resume"):
            output_paths = [*runs.values(), *(Path(output, name) for name in RESULT_FILES)]
            refuse_to_overwrite(output_paths, "choose another output directory, or add --resume to continue")
            barrier()  # otherwise a slower rank would reject the first fold of a faster rank as existing output
        for (repeat, fold), run in runs.items():
            logger.info("Fold %d of %d, repeat %d of %d.", fold, folds, repeat, repeats)
            split = {"fold": f"{fold}/{folds}", "split_seed": config["split_seed"] + repeat - 1}
            results = train_bundle(bundle, data, run, preset, {**settings, **split})
            rows += [{"repeat": repeat, "fold": fold, **row} for row in results["cases"]]
            fold_rows.append({"repeat": repeat, "fold": fold, **results["scores"]})
        evaluate_config = open_workflow(runs[1, 1], "evaluate").parser
        if "pooled_runs" in evaluate_config:  # for report content that is read from the run directories
            evaluate_config["pooled_runs"] = escape_config(list(runs.values()))
        scoring, quartile_rows = evaluate_config.get_parsed_content("scoring"), _compute_quartiles(fold_rows)
        notes = [
            f"{folds}-fold cross-validation, {repeats} times. Each case is scored by a run that did not train on it.",
            *(
                "Over {folds} folds, {score} has the median {median:.3f} and the quartiles {lower_quartile:.3f} and "
                "{upper_quartile:.3f}.".format(**row)
                for row in quartile_rows[: scoring.leading_scores]
            ),
            "Example images are in the report of each fold, in its validation directory.",
        ]
        if read_extension_metadata(runs[1, 1]).get("simulated"):
            notes.append("The data is simulated.")
        figures = evaluate_config.get_parsed_content("figures")(to_table(rows), None)
        title = f"{read_metadata(bundle)['name']}: cross-validation"
        results = write_results(
            output, title, rows, scoring, figures, notes, {"Spread": quartile_rows, "Folds": fold_rows}
        )
        if get_process_rank() == 0:
            write_ensemble_bundle(Path(output), list(runs.values()), results)
            if has_shared_cache:
                shutil.rmtree(settings["cache_dir"], ignore_errors=True)
        return results


def _compute_quartiles(fold_rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the median and the quartiles of each score over the folds in which it is not NaN."""
    rows = []
    for score, values in to_table(fold_rows).items():
        if score not in ("repeat", "fold") and not np.isnan(values).all():
            low, median, high = np.nanpercentile(values, [25, 50, 75]).tolist()
            quartiles = {"lower_quartile": low, "upper_quartile": high, "interquartile_range": high - low}
            rows.append({"score": score, "folds": int(np.isfinite(values).sum()), "median": median, **quartiles})
    return rows
