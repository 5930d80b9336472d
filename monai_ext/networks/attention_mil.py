"""Attention-based multiple-instance learning (MIL) on patch features."""

from collections.abc import Iterable, Sequence

import torch
from monai.networks import eval_mode
from monai.networks.nets import MILModel
from torch import nn

__all__ = ["AttentionMIL"]

VARIANCE_FLOOR = 0.01  # relative to the mean variance, so that a rarely active feature is not amplified
MIN_TRAINING_CORRELATION = 0.5
MIN_CORRELATED_FEATURES = 64
OFFSET_PRIOR_STD = 2.0  # in logits, so that a few slides move the offsets only a little


class AttentionMIL(nn.Module):
    """MONAI's `MILModel` on standardized features. It maps (B, features, patches) bags to (B, classes) logits.

    Args:
        in_channels: the length of a patch's feature vector.
        out_channels: the number of classes.
        attention_channels: the hidden width of the attention network, which is 2048 in `MILModel`.
        dropout: the probability that a feature is dropped from all patches of a training bag.
        pooling: ``att`` for attention (Ilse et al. 2018), or ``mean`` or ``max`` of the patches' logits.

    Example:
        >>> network, bags = AttentionMIL(384, 3).eval(), torch.randn(2, 384, 50)
        >>> network(bags).shape, network.compute_attention(bags).shape
        (torch.Size([2, 3]), torch.Size([2, 50]))
    """

    mean: torch.Tensor
    std: torch.Tensor
    min_correlation: torch.Tensor
    offsets: torch.Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        attention_channels: int = 128,
        dropout: float = 0.25,
        pooling: str = "att",
    ) -> None:
        if pooling not in ("att", "mean", "max"):
            raise ValueError(f"pooling must be att, mean or max, got {pooling!r}")
        super().__init__()
        self.register_buffer("mean", torch.zeros(in_channels))
        self.register_buffer("std", torch.ones(in_channels))
        self.register_buffer("min_correlation", torch.tensor(-1.0))
        self.register_buffer("offsets", torch.zeros(out_channels))
        self.dropout = nn.Dropout1d(dropout)
        self.head = MILModel(out_channels, pooling, backbone=nn.Identity(), backbone_num_features=in_channels)
        if pooling == "att":
            self.head.attention = nn.Sequential(
                nn.Linear(in_channels, attention_channels), nn.Tanh(), nn.Linear(attention_channels, 1)
            )
        nn.init.zeros_(self.head.myfc.weight)

    @torch.no_grad()
    def calibrate(self, bags: Iterable[torch.Tensor]) -> None:
        """Set the standardization from the (features, patches) training `bags`, each with equal weight."""
        moments = [torch.var_mean(bag, 1, correction=0) for bag in bags]
        variances, means = (torch.stack(parts) for parts in zip(*moments, strict=True))
        variance = variances.mean(0) + means.var(0, correction=0)
        self.mean.copy_(means.mean(0))
        self.std.copy_((variance + VARIANCE_FLOOR * variance.mean()).sqrt().clamp(min=1e-12))
        lowest = _correlate_rows(means, means.sum(0) - means).min()  # each slide against all others
        is_informative = lowest > MIN_TRAINING_CORRELATION and len(self.mean) >= MIN_CORRELATED_FEATURES
        self.min_correlation.fill_(lowest / 2 if is_informative else -1)

    @torch.no_grad()
    def fit_offsets(self, bags: Iterable[torch.Tensor], labels: Sequence[int]) -> None:
        """Fit the offset that evaluation mode adds to each class's logit, with the classes weighted equally.

        Attention memorizes the training patches that resemble another class, so the logits of all new slides are
        shifted. The (features, patches) `bags` must thus be held out. If `labels` lacks a class, the offsets are 0.
        """
        self.offsets.zero_()
        if len(set(labels)) < len(self.offsets):
            return
        with eval_mode(self):
            logits = torch.cat([self(bag[None].to(self.mean.device)) for bag in bags]).cpu().double()
        targets = torch.tensor(labels)
        weights = len(targets) / len(self.offsets) / targets.bincount().double()
        offsets = torch.zeros(len(self.offsets), dtype=torch.double, requires_grad=True)
        optimizer = torch.optim.LBFGS([offsets], max_iter=100, line_search_fn="strong_wolfe")

        def compute_loss() -> torch.Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(logits + offsets, targets, weights, reduction="sum")
            loss = loss + (offsets / OFFSET_PRIOR_STD).square().sum() / 2
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        self.offsets.copy_(offsets)

    def forward(self, bags: torch.Tensor) -> torch.Tensor:
        logits = self.head.calc_head(self._standardize_bags(bags))
        return logits if self.training else logits + self.offsets

    def compute_attention(self, bags: torch.Tensor) -> torch.Tensor:
        """Return the (B, patches) weights of the patches, which sum to 1. They are uniform without attention."""
        features = self._standardize_bags(bags)
        scores = self.head.attention(features) if self.head.mil_mode == "att" else torch.zeros_like(features[..., :1])
        return scores[..., 0].softmax(1)

    def detect_other_encoder(self, bags: torch.Tensor) -> torch.Tensor:
        """Return, for each bag, whether its mean is uncorrelated with the training mean, as for another encoder."""
        return _correlate_rows(bags.mean(2), self.mean[None]) < self.min_correlation

    def _standardize_bags(self, bags: torch.Tensor) -> torch.Tensor:
        scale = self.dropout(self.std.reciprocal().expand(bags.shape[0], -1)[..., None])
        return (bags.transpose(1, 2) - self.mean) * scale.transpose(1, 2)


def _correlate_rows(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.cosine_similarity(first - first.mean(1, keepdim=True), second - second.mean(1, keepdim=True))
