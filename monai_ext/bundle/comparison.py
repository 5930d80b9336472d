"""Compare two runs on the patients that neither was trained on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.bundle import ConfigWorkflow

from monai_ext.bundle.location import FORMAT_VERSION, find_bundle, read_json, read_metadata
from monai_ext.bundle.results import RESULT_FILES, describe_sample, write_result_files
from monai_ext.bundle.running import Settings, execute_workflow, open_workflow, unwrap_input_errors
from monai_ext.bundle.split_record import held_out_cases
from monai_ext.bundle.weights import find_weights
from monai_ext.data import InputError, claim_folder, refuse_to_overwrite
from monai_ext.metrics import Scoring, to_table
from monai_ext.metrics.comparison import bootstrap_differences, compute_differences, select_rows
from monai_ext.metrics.scoring import Table
from monai_ext.utils.distributed import barrier
from monai_ext.utils.files import StrPath
from monai_ext.visualize import Report
from monai_ext.visualize.comparison import plot_paired_scores

__all__ = ["compare_bundles"]

RUN_NAMES = ("first", "second")


@unwrap_input_errors()
def compare_bundles(
    first: StrPath, second: StrPath, data: StrPath, output: StrPath, settings: Settings = None
) -> dict[str, Any]:
    """Evaluate two runs of one task on the same cases, write the report to `output`, and return its ``metrics.json``.

    Its ``scores`` are those of `second` minus those of `first`, with ``intervals`` from a paired bootstrap over
    patients. Each run's own evaluation is in the subdirectory ``first`` or ``second``.

    Args:
        first: the baseline: the name of a built-in bundle, or a bundle directory.
        second: the run to compare with it.
        data: a data list or a data directory, with labels.
        output: directory for the reports; created if missing.
        settings: config overrides for both runs. ``subset`` must hold for both; see `held_out_cases`.
    """
    runs, directories = [find_bundle(first), find_bundle(second)], [Path(output, name) for name in RUN_NAMES]
    workflows = []
    for run, directory in zip(runs, directories, strict=True):
        find_weights(run)
        workflows.append(
            open_workflow(run, "evaluate", {**(settings or {}), "dataset_dir": data, "output_dir": directory})
        )
    scorings = [workflow.parser.get_parsed_content("scoring") for workflow in workflows]
    _check_same_task(runs, scorings)
    with claim_folder(output):
        refuse_to_overwrite([*directories, *(Path(output, name) for name in RESULT_FILES)])
        barrier()  # otherwise a slower rank would reject the directories of a faster one
        selection_notes = _restrict_to_shared_cases(runs, workflows, data)
        for workflow in workflows:
            execute_workflow(workflow)
        results = [read_json(directory / "metrics.json") for directory in directories]
        title = f"{read_metadata(runs[0])['name']}: comparison of two runs"
        notes = [f"Each value is the score of the second run, {runs[1].name}, minus that of the first, {runs[0].name}."]
        return _write_comparison(Path(output), title, results, scorings, [*notes, *selection_notes])


def _check_same_task(runs: Sequence[Path], scorings: Sequence[Scoring]) -> None:
    if type(scorings[0]) is not type(scorings[1]):
        raise InputError(f"{runs[1]}: cannot be compared with {runs[0]}, which is for another task")
    expected_classes, actual_classes = (list(getattr(scoring, "classes", ())) for scoring in scorings)
    if len(expected_classes) != len(actual_classes):
        raise InputError(
            f"{runs[1]}: cannot be compared with {runs[0]}: expected classes {expected_classes}, got {actual_classes}"
        )


def _restrict_to_shared_cases(runs: Sequence[Path], workflows: Sequence[ConfigWorkflow], data: StrPath) -> list[str]:
    """Set the ``cases`` of `workflows` to those that both runs select, and return a note on the others."""
    # Each run reads the data with its own settings, so their patients may differ.
    case_lists = [workflow.parser.get_parsed_content("cases") for workflow in workflows]
    selections = [
        {case["name"] for case in held_out_cases(cases, run, workflow.parser["subset"])["cases"]}
        for run, workflow, cases in zip(runs, workflows, case_lists, strict=True)
    ]
    patient_by_name = {case["name"]: case["patient"] for case in case_lists[0]}
    excluded_patients = {patient_by_name.get(name) for name in selections[0] ^ selections[1]}
    names = {name for name in selections[0] & selections[1] if patient_by_name[name] not in excluded_patients}
    if not names:
        raise InputError(
            f"{data}: no patient is held out from both runs; pass other data, or --set subset=all to score them anyway"
        )
    for workflow, cases in zip(workflows, case_lists, strict=True):
        shared_cases = [case | {"patient": patient_by_name[case["name"]]} for case in cases if case["name"] in names]
        workflow.parser["cases"] = {"_target_": shared_cases.copy}  # a component, so that MONAI parses no case name
    excluded_count = len(set(patient_by_name.values())) - len({patient_by_name[name] for name in names})
    return [f"{excluded_count} patients are excluded, as they are not held out from both runs."] * bool(excluded_count)


def _write_comparison(
    output: Path, title: str, results: Sequence[Mapping[str, Any]], scorings: Sequence[Scoring], notes: Sequence[str]
) -> dict[str, Any]:
    tables = [to_table(sorted(result["cases"], key=lambda row: row["name"])) for result in results]
    if tables[0]["name"].tolist() != tables[1]["name"].tolist():
        raise InputError(f"{output}: the runs derived different cases from the data; set their settings alike")
    differences, intervals = compute_differences(scorings, tables), bootstrap_differences(scorings, tables)
    sample_notes = describe_sample(tables[0])
    run_notes = [
        f"{name.capitalize()} run: {note}"
        for name, result in zip(RUN_NAMES, results, strict=True)
        for note in result["notes"]
        if note not in sample_notes
    ]
    notes = [*sample_notes, *notes, *run_notes]
    score_rows = [
        {"score": score, **{name: result["scores"][score] for name, result in zip(RUN_NAMES, results, strict=True)}}
        | {"difference": difference}
        for score, difference in differences.items()
    ]
    patient_rows = _score_patients(scorings, tables, list(differences))
    patient_table, figures = to_table(patient_rows), {}
    # A score such as the AUC may be undefined for single patients, so the one that most patients have is plotted.
    is_defined = {score: np.isfinite(patient_table[f"{score}_difference"]) for score in differences}
    if is_defined[score := max(is_defined, key=lambda score: 2 * is_defined[score].mean() > 1)].any():
        first, second = (patient_table[f"{score}_{name}"][is_defined[score]] for name in RUN_NAMES)
        figures["Each patient under both runs"] = plot_paired_scores(first, second, score)
    report_tables = {"Runs": score_rows, "Patients": patient_rows}
    content = {"format_version": FORMAT_VERSION, "scores": differences, "intervals": intervals, "notes": notes}
    content |= {caption.lower(): rows for caption, rows in report_tables.items()}
    report = Report(title, notes, differences, intervals, scorings[0].descriptions, figures, report_tables)
    write_result_files(output, patient_rows, report, content)
    return content


def _score_patients(scorings: Sequence[Scoring], tables: Sequence[Table], score_names: list[str]) -> list[dict]:
    order = np.argsort(tables[0]["patient"], kind="stable")
    patients, starts = np.unique(tables[0]["patient"][order], return_index=True)
    rows = []
    for patient, indices in zip(patients.tolist(), np.split(order, starts[1:]), strict=True):
        first, second = (
            scoring.summary(select_rows(table, indices)) for scoring, table in zip(scorings, tables, strict=True)
        )
        row = {"patient": patient, "cases": len(indices)}
        for name in score_names:
            values = first.get(name, np.nan), second.get(name, np.nan)
            row |= {
                f"{name}_first": values[0],
                f"{name}_second": values[1],
                f"{name}_difference": values[1] - values[0],
            }
        rows.append(row)
    return rows
