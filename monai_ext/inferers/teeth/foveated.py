"""Whole-jaw inference with the semantic model."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from monai_ext.data.readers.teeth.labels import check_jaw
from monai_ext.inferers.teeth.posing import MIN_POINTS, AlignedJaw, predict_in_chunks, predict_with_refinement
from monai_ext.networks.points.backbones import Encoding
from monai_ext.networks.teeth.semantic import ToothSegmenter, marginalize_jaw
from monai_ext.ops.points.sampling import Cloud, fovea_log_weights, weighted_sample
from monai_ext.ops.teeth.arch import JAWS, TEETH_PER_JAW, is_in_crown_region
from monai_ext.ops.teeth.quadrants import check_side

__all__ = ["FoveatedInferer"]


class FoveatedInferer(Inferer):
    """Algorithm 4: align a scan, then move the fovea to unlabeled queries until all have been in its dense region.

    The output is (B, 23, Q): the probabilities of the gingiva and the 16 tooth indices, then six channels that are
    constant over the queries: the probability of an upper jaw, `FoundTeeth.fit`, and the probabilities that the jaw,
    the side, both, and the given `jaw` and `side` are correct. The dense region is the ball of radius `sigma` around
    the fovea; the thesis compares the kernel's value with sigma instead.

    Args:
        points: M, the number of points sampled around each fovea.
        sigma: the width of the fovea, in mm. None processes the whole surface in one pass, which suits 0.9 mm spacing.
        floor: the minimum of the sampling kernel; see `fovea_log_weights`.
        find_pose: estimate the pose. If False, the inputs must already be in the arch frame.
        skip_sure: predict dense queries individually only near label boundaries, and per voxel elsewhere.
        jaw: ``upper`` or ``lower``, if it is known.
        side: ``left`` or ``right``, the patient's side that a partial scan shows. Ignored for a scan of both sides.
    """

    def __init__(
        self,
        points: int = 3072,
        sigma: float | None = None,
        floor: float = 0.15,
        find_pose: bool = True,
        skip_sure: bool = True,
        jaw: str | None = None,
        side: str | None = None,
    ) -> None:
        self.points, self.sigma, self.floor, self.find_pose = points, sigma, floor, find_pose
        self.skip_sure, self.jaw, self.side = skip_sure, check_jaw(jaw), check_side(side)

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        pose_model = network if self.find_pose else None
        jaws = (AlignedJaw.from_image(image, pose_model, self.jaw, self.side) for image in inputs)
        return torch.stack([self._label_jaw(jaw, network) for jaw in jaws])

    def _label_jaw(self, jaw: AlignedJaw, network: ToothSegmenter) -> Tensor:
        sums = jaw.queries.pos.new_zeros(len(jaw.queries), TEETH_PER_JAW + 2)
        for sample, dense_indices in self._iterate_foveae(jaw, network.backbone.spacing):
            predict_chunk = partial(_predict_probabilities, network, network.backbone(sample))
            predict, queries = partial(predict_in_chunks, predict_chunk), jaw.queries[dense_indices]
            if self.skip_sure:
                sums[dense_indices] += predict_with_refinement(predict, queries, lambda rows: rows[:, :-1].argmax(1))
            else:
                sums[dense_indices] += predict(queries)
        upper_probability = float(sums[:, -1].sum() / sums[:, 1:-1].sum().clamp_min(1e-6))
        # The mean over the points is less certain than the jaw as a whole, so its odds are squared.
        jaw_weights = (1 - upper_probability) ** 2, upper_probability**2
        if jaw.jaw is not None:
            upper_probability = JAWS.index(jaw.jaw)
        jaw_probability = jaw_weights[upper_probability > 0.5] / sum(jaw_weights)
        confidence = jaw.confidence.limit(jaw_probability, jaw.is_one_sided, is_given=jaw.jaw is not None)
        sums[:, 0] += 1e-9  # queries outside every fovea become gingiva
        sums[:, :-1] /= sums[:, :-1].sum(1, keepdim=True)
        sums[:, -1] = upper_probability
        constants = sums.new_tensor([jaw.fit, *astuple(confidence)])
        return torch.cat([sums, constants.expand(len(sums), -1)], 1).T

    def _iterate_foveae(self, jaw: AlignedJaw, spacing: float) -> Iterator[tuple[Cloud, Tensor]]:
        """Yield each foveated sample, and the indices of the queries in its dense region."""
        query_indices = is_in_crown_region(jaw.queries.pos).nonzero()[:, 0]
        if len(jaw.surface) < MIN_POINTS or not len(query_indices):
            return
        if not self.sigma:
            yield jaw.surface, query_indices
            return
        surface, generator = jaw.surface.resampled(spacing), torch.Generator().manual_seed(0)
        positions, is_pending = jaw.queries.pos[query_indices], torch.ones_like(query_indices, dtype=torch.bool)
        while is_pending.any():
            pending_indices = is_pending.nonzero()[:, 0]
            fovea = positions[pending_indices[int(torch.randint(len(pending_indices), (), generator=generator))]]
            weights = fovea_log_weights(surface.pos, fovea, self.sigma, self.floor)
            is_dense = (positions - fovea).norm(dim=1) < self.sigma
            yield surface[weighted_sample(weights, self.points, generator)], query_indices[is_dense]
            is_pending &= ~is_dense


def _predict_probabilities(network: ToothSegmenter, encoding: Encoding, queries: Cloud) -> Tensor:
    """Return the probabilities (Q, 18) of the gingiva, the 16 tooth indices, and any upper tooth."""
    probabilities = network.head(network.backbone.at(encoding, queries)).softmax(1)
    return torch.cat([marginalize_jaw(probabilities), probabilities[:, -TEETH_PER_JAW:].sum(1, True)], 1)
