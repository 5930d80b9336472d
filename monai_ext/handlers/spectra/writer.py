"""Write the predictions for spectra."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from monai_ext.data import InputError, LazySpectra, refuse_to_overwrite, to_pixel_map
from monai_ext.data.readers.spectra.source import is_imzml
from monai_ext.data.writers.spectra_maps import choose_map_origin, write_channel_map, write_class_map
from monai_ext.handlers.prediction_table import OVERWRITE_ADVICE, PredictionTable
from monai_ext.utils.files import StrPath

__all__ = ["SpectraWriter"]

logger = logging.getLogger(__name__)

REASONS = ("", "no signal", "unlike the training spectra: noise or off-tissue matrix or another sample type")


class SpectraWriter:
    """Write a `PredictionTable` with one row per spectrum, and each imzML file's ``_pred.png`` and ``_prob.tif``.

    Args:
        output_dir: the directory for the predictions; created if missing.
        cases: all inputs.
        classes: the class names.
        resume: skip the inputs that already have rows instead of raising `InputError`.
        probabilities: whether to write ``_prob.tif``.
    """

    def __init__(
        self,
        output_dir: StrPath,
        cases: Sequence[dict],
        classes: Sequence[str],
        resume: bool = False,
        probabilities: bool = True,
    ) -> None:
        self.output_dir, self.classes, self.probabilities = Path(str(output_dir)), classes, probabilities
        self.table = PredictionTable(self.output_dir, cases, classes, resume)

    def pending(self) -> list[dict]:
        """Return the cases that have no rows yet. Raises `InputError` instead of overwriting another input's maps."""
        pending = protected = self.table.pending()
        advice = OVERWRITE_ADVICE
        if self.table.resume:
            # Maps without rows come from an interrupted run, unless another input with the same name wrote them.
            names = {Path(image).stem for image in self.table.get_other_images(pending) if is_imzml(image)}
            protected = [case for case in pending if Path(case["name"]).name in names]
            advice = "it belongs to another input with the same name, so choose another output directory"
            logger.info(
                "%d of %d inputs are already done.", len(self.table.cases) - len(pending), len(self.table.cases)
            )
        refuse_to_overwrite((path for case in protected for path in self._get_map_paths(case)), advice)
        return pending

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._write_case)
        engine.add_event_handler(Events.COMPLETED, self.table.finish)

    def write(self, case: Mapping[str, Any], item: Mapping[str, Any]) -> None:
        """Write the maps of `case`, and then its rows, which mark it as done."""
        probabilities, coordinates = item["pred"].cpu().numpy(), item["coordinates"]
        details, positions = _describe_spectra(case["image"], item["image"], probabilities), None
        if is_imzml(case["image"]):
            self._write_maps(case, probabilities, coordinates, item["image"].source.pixel_size)
            positions = coordinates if np.ptp(coordinates[:, 2]) else coordinates[:, :2]
        self.table.add(case["image"], probabilities, positions, details)

    def _write_case(self, engine: Any) -> None:
        if engine.state.output is not None:
            self.write(engine.dataset.data[engine.state.batch], engine.state.output)

    def _write_maps(
        self, case: Mapping[str, Any], probabilities: np.ndarray, coordinates: np.ndarray, pixel_size: Any
    ) -> None:
        origin = choose_map_origin(coordinates)
        if (origin[:2] > 1).any():
            logger.warning(
                "%s: the region is far from x = y = 1, so its maps start at x %d, y %d.", case["image"], *origin[:2]
            )
        try:
            grid = to_pixel_map(probabilities, coordinates - origin + 1)
        except InputError as error:
            logger.warning("%s: writing rows but no maps: %s.", case["image"], error)
            return
        png_path, stack_path, probability_path = self._get_map_paths(case)
        write_class_map(png_path if grid.ndim == 3 else stack_path, grid)
        if self.probabilities:
            write_channel_map(probability_path, grid, {"classes": list(self.classes)}, origin, pixel_size)

    def _get_map_paths(self, case: Mapping[str, Any]) -> list[Path]:
        suffixes = ("_pred.png", "_pred.tif", "_prob.tif") if is_imzml(case["image"]) else ()
        return [self.output_dir / (case["name"] + suffix) for suffix in suffixes]


def _describe_spectra(image: StrPath, spectra: LazySpectra, probabilities: np.ndarray) -> dict[str, list[str]]:
    """Log the mass shift and the spectra without a class, and return the columns ``reason`` and ``shift_ppm``."""
    reasons, reference = np.isnan(probabilities).any(1) * np.where(spectra.is_empty, 1, 2), spectra.reference
    for index, count in enumerate(np.bincount(reasons)):
        if index and count:
            logger.warning("%s: %d of %d spectra get no class (%s).", image, count, len(reasons), REASONS[index])
    if len(spectra.missing_peaks):
        logger.info("%s: lacks %d peaks that hardly affect the prediction.", image, len(spectra.missing_peaks))
    details = {"reason": [REASONS[index] for index in reasons.tolist()]} if reference.pattern else {}
    if reference.calibration:
        details["shift_ppm"] = [
            "" if index else f"{shift:z.1f}"
            for index, shift in zip(reasons.tolist(), spectra.shifts.tolist(), strict=True)
        ]
        if len(shifts := spectra.shifts[reasons == 0]) > 1:
            quantiles = np.quantile(shifts, [0.5, 0.05, 0.95])
            logger.info(
                "%s: corrected a mass shift of %+.0f ppm (%+.0f to %+.0f in 90%% of the pixels).", image, *quantiles
            )
    return details
