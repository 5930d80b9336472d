"""Compare the stain normalizers on one set of tiles, as in Tables 3.2 to 3.4 of the thesis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from monai_ext.bundle.location import FORMAT_VERSION
from monai_ext.bundle.results import refuse_earlier_results, write_result_files
from monai_ext.data import InputError, claim_folder, read_cases
from monai_ext.inferers.stain.files import METHODS, make_normalizer
from monai_ext.metrics.stain.comparison import score_normalizers, summarize_labs, summarize_methods
from monai_ext.transforms.stain.load import LoadRGB, check_rgb_case
from monai_ext.utils.files import StrPath
from monai_ext.utils.progress import track_progress
from monai_ext.visualize import Report
from monai_ext.visualize.stain import MAX_COLUMNS, plot_method_boxes, plot_method_examples

__all__ = ["compare_normalizers"]

NOTES = (
    "NMI is a region's median intensity divided by its 95th percentile. A lower standard deviation (sd) or coefficient "
    "of variation (cv) across images means more constant color.",
    "Removing contrast also lowers them, so read them with ssim, the structural similarity to the original.",
    "background_change is an image's mean change on the background, in 8-bit levels.",
)


def compare_normalizers(
    data: StrPath, reference: StrPath, output_dir: StrPath, methods: Sequence[str] = ()
) -> dict[str, Any]:
    """Normalize each tile with each method on the CPU, write the report, and return its ``metrics.json``.

    Args:
        data: a directory or a data list of H&E tiles. With a ``lab`` column, each lab is also scored separately.
        reference: the path of the image whose colors are the target.
        output_dir: directory for ``report.html``, ``metrics.json`` and ``metrics.csv``; created if missing.
        methods: names for `make_normalizer`. Defaults to all of them. The learned ones use their built-in weights.
    """
    normalizers: dict[str, Callable[[np.ndarray], Any]] = {"none": np.asarray}
    normalizers |= {method.lower(): make_normalizer(method, reference) for method in methods or METHODS}
    cases, load_image = read_cases(data, labels=None, inspect=check_rgb_case), LoadRGB()
    if len(cases) < 2:
        raise InputError(f"{data}: a standard deviation requires at least 2 images, got {len(cases)}")
    with claim_folder(output_dir):
        refuse_earlier_results(output_dir)
        rows = [
            {key: case[key] for key in ("name", "lab") if key in case} | row
            for case in track_progress(cases, "Scoring")
            for row in score_normalizers(load_image(case["image"]).numpy(), normalizers)
        ]
        examples = list({case.get("lab", case["name"]): case for case in cases}.items())[:MAX_COLUMNS]
        figures = {
            "NMI by method": plot_method_boxes(rows),
            "Examples": plot_method_examples(
                {title: load_image(case["image"]).numpy() for title, case in examples}, normalizers
            ),
        }
        tables = {"Methods": summarize_methods(rows), "Nuclei within each lab": summarize_labs(rows)}
        content = {"format_version": FORMAT_VERSION, "methods": tables["Methods"]}
        content["labs"] = tables["Nuclei within each lab"]
        report = Report("Stain normalizers", [f"{len(cases)} images.", *NOTES], figures=figures, tables=tables)
        write_result_files(output_dir, rows, report, content)
    return content
