"""Paired differences between the scores of two models on the same cases."""

from collections.abc import Sequence

import numpy as np

from monai_ext.metrics.scoring import Scoring, Table, bootstrap_intervals


def compute_differences(scorings: Sequence[Scoring], tables: Sequence[Table]) -> dict[str, float]:
    """Return the second model's scores minus the first's, for the scores that both have."""
    first, second = (scoring.summary(table) for scoring, table in zip(scorings, tables, strict=True))
    return {name: second[name] - value for name, value in first.items() if name in second}


def bootstrap_differences(scorings: Sequence[Scoring], tables: Sequence[Table]) -> dict[str, tuple[float, float]]:
    """Return the 95% interval of each of `compute_differences`. The rows of both `tables` must be the same cases.

    Both models are scored on each resample of the patients, so the variation between patients cancels.
    """

    def summarize_resample(resample: Table) -> dict[str, float]:
        return compute_differences(scorings, [select_rows(table, resample["row"]) for table in tables])

    patients = tables[0]["patient"]
    index_table = {"patient": patients, "row": np.arange(len(patients))}
    return bootstrap_intervals(summarize_resample, index_table, allow_zero_width=True)


def select_rows(table: Table, rows: np.ndarray) -> Table:
    """Return the `rows` of `table`, which are indices or a mask."""
    return {column: values[rows] for column, values in table.items()}
