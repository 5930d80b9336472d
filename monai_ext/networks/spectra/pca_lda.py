"""PCA-LDA, the classical baseline for spectrum classification."""

from collections.abc import Sequence

import torch
from torch import nn

from monai_ext.data import InputError
from monai_ext.networks.spectra.isotope import LogPeaks
from monai_ext.ops.spectra.components import compute_principal_components

__all__ = ["PCALDA"]


class PCALDA(nn.Module):
    """Linear discriminant analysis of the leading principal components, as one dense layer that `fit` sets.

    The class priors are equal. The input is (B, 1, length), and the output logits (B, out_channels).

    The preset ``pca_lda`` departs from the thesis in averaging several `components` and in using `peak_width`. The
    thesis's baseline, with up to 100 components of the spectra themselves, is ``PCALDA(length, components=100)``.

    Args:
        length: the number of bins in a spectrum.
        out_channels: the number of classes.
        components: the number of components, or several numbers whose discriminants are averaged. Selecting one by
            cross-validation performs worse, because the selection is mostly noise with a few dozen patients.
        peak_width: the peak width in bins. If given, PCA is applied to unstandardized `LogPeaks` features. This is not
            in the thesis; it prevents the strongest peaks and their drift from dominating the components.
    """

    def __init__(
        self,
        length: int,
        out_channels: int = 2,
        components: int | Sequence[int] = (5, 10, 20, 40, 70, 100),
        peak_width: int | None = None,
    ) -> None:
        super().__init__()
        self.counts = [components] if isinstance(components, int) else sorted(components)
        if not self.counts or self.counts[0] < 1:
            raise ValueError(f"components must be one or more positive numbers, got {components!r}")
        peaks = LogPeaks(length, peak_width) if peak_width else None
        self.peaks = peaks or nn.Identity()
        self.classifier = nn.Linear(len(peaks.mean) if peaks else length, out_channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.peaks(x).flatten(1))

    def penalty(self) -> float:
        """Return 0: the model has no regularization term."""
        return 0.0

    @torch.no_grad()
    def fit(self, spectra: torch.Tensor, labels: torch.Tensor) -> None:
        """Fit the dense layer to `spectra` (N, 1, length) and class indices `labels`. Every class must be present."""
        device, classes = self.classifier.weight.device, self.classifier.out_features
        features = torch.cat([self.peaks(part.to(device))[:, 0] for part in spectra.split(64)]).cpu()
        mean, directions = compute_principal_components(features, self.counts[-1])
        residual_dof, labels = len(features) - classes, labels.cpu()
        if (max_count := min(len(directions), residual_dof)) < 1:
            raise InputError(
                f"PCA-LDA requires more distinct spectra than classes, got {len(features)} spectra for {classes} "
                "classes"
            )
        scores = (features.sub_(mean) @ directions.T).double()
        centroids = torch.stack([scores[labels == index].mean(0) for index in range(classes)])
        scores -= centroids[labels]
        covariance = scores.T @ scores / len(scores)
        # Counts that reach the degrees of freedom separate any labeling, so they are excluded.
        counts = {min(count, max_count) for count in self.counts if count < residual_dof} or {max_count}
        weights = torch.zeros_like(centroids)
        for count in counts:
            weights[:, :count] += centroids[:, :count] @ covariance[:count, :count].pinverse() / len(counts)
        weight = weights.float() @ directions
        self.classifier.load_state_dict({"weight": weight, "bias": -(weights * centroids).sum(1) / 2 - weight @ mean})
