"""The self-contained HTML report."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from monai_ext.data import write_text
from monai_ext.utils.files import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Report", "best_median_worst", "plot_history"]

MAX_TABLE_ROWS = 2000


@dataclass
class Report:
    """An HTML page without external resources or scripts. All text is escaped.

    Attributes:
        title: the heading.
        notes: sentences below the heading, such as a description of the data.
        scores: the value of each score, by name.
        intervals: the 95% confidence interval of each score, by name.
        descriptions: the description of each score, by name.
        figures: the figures, by caption.
        tables: the rows of each table, by caption.
    """

    title: str
    notes: Sequence[str] = ()
    scores: Mapping[str, float] = field(default_factory=dict)
    intervals: Mapping[str, Sequence[float]] = field(default_factory=dict)
    descriptions: Mapping[str, str] = field(default_factory=dict)
    figures: Mapping[str, "Figure"] = field(default_factory=dict)
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)

    def write(self, path: StrPath) -> None:
        """Write the page atomically."""
        import jinja2

        environment = jinja2.Environment(loader=jinja2.PackageLoader("monai_ext.visualize"), autoescape=True)
        environment.filters.update(number=format_number, png=_encode_data_uri, columns=_list_columns)
        write_text(path, environment.get_template("report.html").render(vars(self), max_rows=MAX_TABLE_ROWS))


def format_number(value: Any) -> str:
    """Format a float with about three digits, None and NaN as "n/a", and any other `value` with `str`."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "n/a"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.{1 if abs(value) >= 10 else 4 if 0 < abs(value) < 0.1 else 3}f}"


def best_median_worst(quality: np.ndarray, each: int = 2) -> dict[int, str]:
    """Map the indices of up to `each` best, median and worst rows of `quality` to that word. NaN rows are skipped."""
    order = [int(row) for row in np.argsort(-quality, kind="stable") if not np.isnan(quality[row])]
    each = min(each, max(1, len(order) // 3))
    middle = (len(order) - each) // 2
    groups = {"best": order[:each], "median": order[middle : middle + each], "worst": order[-each:]}
    return {row: rank_name for rank_name, rows in groups.items() for row in rows}


def plot_history(history: Sequence[Mapping[str, float]]) -> "Figure":
    """Plot the losses and validation scores in `history` against the training step."""
    from matplotlib.figure import Figure  # slow to import, and not needed for inference

    figure = Figure(figsize=(11, 3), layout="constrained")
    names = dict.fromkeys(name for row in history for name in row if name not in ("epoch", "step", "seconds"))
    for axes, is_loss in zip(figure.subplots(1, 2), (True, False), strict=True):
        for name in [name for name in names if name.startswith("val_") != is_loss][:3]:
            points = [(row["step"], row[name]) for row in history if row.get(name) is not None]
            if points:
                axes.plot(*zip(*points, strict=True), marker=".", label=name.removeprefix("val_"))
                axes.legend(frameon=False)
        axes.set(title="Training" if is_loss else "Validation", xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _encode_data_uri(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _list_columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))
