"""Needle search in a volume, followed by refinement passes on grids aligned with the candidates."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from nibabel.affines import apply_affine, voxel_sizes
from scipy import ndimage, special

from monai_ext.data.views.needle import WorkingGrid, check_beam_axis, check_max_needles, get_affine_in_mm
from monai_ext.ops.needle.detection import detect_needles, detect_repeatedly, select_separate_needles
from monai_ext.ops.needle.fit import check_axis_model
from monai_ext.ops.needle.grids import compute_enclosing_grid, sample_box
from monai_ext.ops.needle.shape import BeamAxis, Needle, compute_view_frame
from monai_ext.transforms.needle.intensity import compress_echoes

__all__ = ["NeedleInferer"]

CONTEXT_VOXELS = 10  # padding around an ROI
# ROI margins beside the shaft and beyond its ends, in mm: around a candidate, and around the best needle.
COARSE_MARGINS_MM, FINE_MARGINS_MM = (2.0, 12.0), (1.0, 3.0)
MIN_TRACKING_CONFIDENCE = 0.7
MIN_NEEDLE_CONFIDENCE = 0.2  # a candidate that may be reported, and so needs all passes
SEARCH_INTERVAL = 10
FITS_PER_CANDIDATE = 3
Dense = Callable[[torch.Tensor, Any, torch.Tensor], torch.Tensor]
Predictor = Callable[[np.ndarray, np.ndarray], np.ndarray]


class NeedleInferer(Inferer):
    """Predict needle probabilities (B, T, X, Y, Z) for frames (B, T, X, Y, Z) from `NormalizeUltrasound`.

    The whole volume is first searched on a `WorkingGrid`. A region of interest (ROI) along each of the best candidates
    is then resampled so that the candidate is in the network's planes, where a needle is most visible, and these
    predictions replace those of the search. Each needle gets one more pass, at twice the transverse resolution.

    The candidates only define the ROIs. `FitNeedle` fits the reported needle to the returned probabilities with the
    same detector, so that the probabilities of several networks can be averaged first.

    In a sequence, the first ROIs of a frame are the previous frame's needles. A full search runs if one of them is no
    longer confident, and on every tenth frame, so that a tracking error does not persist. With `max_needles` above 1,
    the last frame is searched too, and a needle that a search adds is tracked backward to the frame where it appears.

    Args:
        dense: a `TriplanarInferer` or `MultiSliceInferer` with ``fill=-1.5``, for the ROIs.
        search: the inferer for the whole volume. Defaults to `dense`.
        spacing: voxel size of the working grid, in mm. It is also assumed for a tensor without an affine.
        beam_axis: voxel axis of the ultrasound beam, or None.
        candidates: number of candidates that get a refinement pass. With 0, the search result is returned. Each
            additional needle adds one.
        axis: see `ops.fit_needles`.
        check_echo: see `ops.judge_needle`.
        search_bias: offset of the search's log odds. A higher one makes fainter lines candidates.
        forward: a wrapper that calls an inferer, such as `MixedPrecisionInferer`.
        max_needles: the maximum number of needles per frame.
        prior_offset: an offset of the result's log odds outside the last pass, which does not affect the candidates.
            A needle voxel is far less probable there than in the training samples.
    """

    def __init__(
        self,
        dense: Dense,
        search: Dense | None = None,
        spacing: float = 0.5,
        beam_axis: BeamAxis = None,
        candidates: int = 3,
        axis: str = "auto",
        check_echo: bool = True,
        search_bias: float = 0.0,
        forward: Callable[..., torch.Tensor] | None = None,
        max_needles: int = 1,
        prior_offset: float = 0.0,
    ) -> None:
        self.max_needles, self.prior_offset = check_max_needles(max_needles), prior_offset
        self.dense, self.search, self.forward = dense, search or dense, forward
        self.spacing, self.beam_axis = spacing, check_beam_axis(beam_axis)
        self.axis, self.check_echo = check_axis_model(axis), check_echo
        self.candidates, self.search_bias = candidates, search_bias

    def __call__(self, inputs: torch.Tensor, network: Any) -> torch.Tensor:  # type: ignore[override]
        def create_predictor(inferer: Dense) -> Predictor:
            def predict_log_odds(volume: np.ndarray, requested: np.ndarray) -> np.ndarray:
                batch = torch.from_numpy(compress_echoes(volume)).to(inputs.device)[None, None]
                arguments = network, torch.from_numpy(requested)
                logits = self.forward(batch, inferer, *arguments) if self.forward else inferer(batch, *arguments)
                return (logits[0, 1] - logits[0, 0]).cpu().numpy()

            return predict_log_odds

        search, dense = create_predictor(self.search), create_predictor(self.dense)
        result, frames = torch.zeros(inputs.shape), inputs.as_subclass(torch.Tensor)
        for index, sequence in enumerate(result):
            image = inputs[index] if len(inputs) > 1 else inputs
            affine = get_affine_in_mm(image, None if hasattr(inputs, "affine") else self.spacing)
            grid = WorkingGrid(inputs.shape[2:], affine, self.spacing, self.beam_axis)
            self._predict_sequence(frames[index], grid, affine, search, dense, sequence)
        return result.to(inputs.device)

    def _predict_sequence(
        self,
        frames: torch.Tensor,
        grid: WorkingGrid,
        affine: np.ndarray,
        search: Predictor,
        dense: Predictor,
        result: torch.Tensor,
    ) -> None:
        def predict_frame(index: int, tracked: list[Needle], may_search: bool) -> list[Needle]:
            """Write the probabilities of one frame, and return its confident needles."""
            volume = grid.resample_to_working_grid(frames[index].float()).cpu().numpy()
            frame = _Frame(volume, grid.affine, dense, self)
            rois, needles = frame.refine_candidates(tracked)
            if may_search and len(needles) < max(len(tracked), 1):
                log_odds = search(volume, volume > 0) + self.search_bias
                prior_offset = self.prior_offset if self.candidates else 0.0
                result[index] = grid.resample_to_original_grid(torch.from_numpy(log_odds + prior_offset).sigmoid())
                rois, needles = frame.refine_candidates(frame.select_candidates(special.expit(log_odds)))
            for roi in rois:
                roi.write_probabilities(result[index].numpy(), affine, self.spacing)
            return needles

        needles_by_frame: list[list[Needle]] = []
        for index in range(len(frames)):
            is_due = index % SEARCH_INTERVAL == 0 or (self.max_needles > 1 and index == len(frames) - 1)
            needles_by_frame.append(predict_frame(index, [] if is_due else needles_by_frame[-1], may_search=True))
        for index in range(len(frames) - 2, -1, -1) if self.max_needles > 1 else ():
            if 0 < len(needles_by_frame[index]) < len(needles_by_frame[index + 1]):
                tracked = select_separate_needles(needles_by_frame[index] + needles_by_frame[index + 1], 0)
                needles_by_frame[index] = predict_frame(index, tracked, may_search=False)


@dataclass
class _ROIPrediction:
    """The predicted log odds in a box around a candidate."""

    log_odds: np.ndarray
    affine: np.ndarray
    candidate: Needle
    radius: float
    end_margin: float

    def write_probabilities(self, probabilities: np.ndarray, affine: np.ndarray, spacing: float) -> None:
        voxels = self.candidate.voxels(probabilities.shape, affine, self.radius, self.end_margin)
        # A thin needle can pass between the centers of large voxels, so each voxel gets the maximum over its extent.
        max_offsets = (1 - spacing / voxel_sizes(affine)) / 2
        offsets = itertools.product(*([-offset, 0, offset] if offset > 0.1 else [0] for offset in max_offsets))
        to_box = np.linalg.solve(self.affine, affine)
        points = (apply_affine(to_box, voxels + offset).T for offset in offsets)
        log_odds = [ndimage.map_coordinates(self.log_odds, shifted, order=1, mode="nearest") for shifted in points]
        probabilities[*voxels.T] = special.expit(np.max(log_odds, axis=0))


@dataclass
class _Frame:
    """One volume on the working grid."""

    volume: np.ndarray
    affine: np.ndarray
    predict_log_odds: Predictor
    inferer: NeedleInferer

    def select_candidates(self, probabilities: np.ndarray) -> list[Needle]:
        """Return the probable needles in the search's `probabilities`, followed by the best other candidates."""
        inferer, image = self.inferer, (self.volume, self.affine)
        options = inferer.axis, inferer.check_echo, MIN_NEEDLE_CONFIDENCE, inferer.max_needles
        ranked = detect_repeatedly(
            (probabilities, self.affine), image, FITS_PER_CANDIDATE * inferer.candidates, *options
        )
        needles = select_separate_needles(ranked, MIN_NEEDLE_CONFIDENCE)[: inferer.max_needles] or ranked[:1]
        return needles + [candidate for candidate in ranked if candidate not in needles][: inferer.candidates - 1]

    def refine_candidates(self, candidates: list[Needle]) -> tuple[list[_ROIPrediction], list[Needle]]:
        """Predict an ROI around each candidate and a finer one per needle; return them and the needles to track."""
        rois = [self._predict_roi(candidate, *COARSE_MARGINS_MM, upsampling=1) for candidate in candidates]
        probability_maps = ((special.expit(roi.log_odds), roi.affine) for roi in rois)
        image = self.volume, self.affine
        ranked = detect_needles(probability_maps, image, 1, self.inferer.axis, self.inferer.check_echo)
        needles = select_separate_needles(ranked, MIN_NEEDLE_CONFIDENCE)[: self.inferer.max_needles] or ranked[:1]
        for roi in rois:
            roi.log_odds += self.inferer.prior_offset
        rois = [self._predict_roi(needle, *FINE_MARGINS_MM, upsampling=2) for needle in needles] + rois
        # The best ROIs are written last, over the others.
        return rois[::-1], [needle for needle in needles if needle.confidence >= MIN_TRACKING_CONFIDENCE]

    def _predict_roi(
        self, candidate: Needle, lateral_margin: float, end_margin: float, upsampling: int
    ) -> _ROIPrediction:
        """Predict the ROI around `candidate`. An `upsampling` above 1 interleaves transverse sub-voxel shifts."""
        radius, spacing = lateral_margin + candidate.diameter / 2, self.inferer.spacing
        points = candidate.at(np.linspace(-end_margin, candidate.length + end_margin, 9))
        frame = compute_view_frame(candidate, self.affine, None if self.inferer.beam_axis is None else 0)
        affine, shape = compute_enclosing_grid(points, frame, radius + spacing / 2, spacing)
        log_odds = np.empty(shape * [upsampling, 1, upsampling], np.float32)
        requested = np.pad(np.ones(shape, bool), CONTEXT_VOXELS)
        for row_shift, column_shift in itertools.product(range(upsampling), repeat=2):
            shifted_affine = affine.copy()
            shift = np.array([row_shift, 0, column_shift]) / upsampling
            shifted_affine[:, 3] += affine[:, :3] @ (shift - CONTEXT_VOXELS)
            box = sample_box(self.volume, self.affine, shifted_affine, requested.shape)
            predicted = self.predict_log_odds(box, requested)
            log_odds[row_shift::upsampling, :, column_shift::upsampling] = predicted[requested].reshape(shape)
        return _ROIPrediction(log_odds, affine / [upsampling, 1, upsampling, 1], candidate, radius, end_margin)
