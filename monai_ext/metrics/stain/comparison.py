"""The scores of several stain normalizers on the same images."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.metrics.scoring import compute_defined_mean, to_table
from monai_ext.metrics.stain.constancy import nmi_spread, score_normalization
from monai_ext.metrics.stain.regions import REGIONS, find_background, find_stain_regions
from monai_ext.metrics.stain.scoring import group_rows_by_lab

Row = dict[str, Any]


def score_normalizers(image: np.ndarray, normalizers: Mapping[str, Callable[[np.ndarray], Any]]) -> list[Row]:
    """Return one row for each of the named `normalizers` on a (3, H, W) uint8 `image`.

    A row has the ``method``, the scores of `score_normalization`, the ``background_change`` in 8-bit levels, averaged
    over `find_background`, and the ``cpu_ms`` of the call, summed over threads.
    """
    regions, background, rows = find_stain_regions(image), find_background(image), []
    for method, normalize in normalizers.items():
        start = time.process_time()
        result = normalize(image)
        cpu_ms = 1000 * (time.process_time() - start)
        change = compute_defined_mean(np.abs(result[:, background].astype(float) - image[:, background]).ravel())
        scores = score_normalization(image, result, regions)
        rows.append({"method": method, **scores, "background_change": change, "cpu_ms": cpu_ms})
    return rows


def summarize_methods(rows: Sequence[Row]) -> list[Row]:
    """Summarize the `rows` of `score_normalizers` by method, over all images."""
    summaries = []
    for method, table in _group_by_method(rows).items():
        spreads = {region: nmi_spread(table[f"nmi_{region}"]) for region in REGIONS}
        summaries.append(
            {"method": method}
            | {f"{region}_{name}": spreads[region][name] for name in ("sd", "cv") for region in REGIONS}
            | {
                "ssim": compute_defined_mean(table["ssim"]),
                "max_background_change": float(np.fmax.reduce(table["background_change"])),
                "median_cpu_ms": float(np.median(table["cpu_ms"])),  # a mean would include Numba's compilation
            }
        )
    return summaries


def summarize_labs(rows: Sequence[Row]) -> list[Row]:
    """Return the variation of the nuclei's NMI within each ``lab``, and its mean over the labs (Table 3.4)."""
    summaries = []
    for method, table in _group_by_method(rows).items():
        spreads = {lab: nmi_spread(table["nmi_nuclei"][mask]) for lab, mask in group_rows_by_lab(table).items()}
        for name in ("sd", "cv"):
            values = {f"lab {lab}": spread[name] for lab, spread in spreads.items()}
            mean = compute_defined_mean(list(values.values()))
            summaries.append({"method": method, "statistic": name, "mean": mean, **values})
    return sorted(summaries, key=lambda row: row["statistic"] == "cv")


def _group_by_method(rows: Sequence[Row]) -> dict[str, dict[str, np.ndarray]]:
    methods = dict.fromkeys(row["method"] for row in rows)
    return {method: to_table([row for row in rows if row["method"] == method]) for method in methods}
