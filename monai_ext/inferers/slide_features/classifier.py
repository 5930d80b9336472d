"""Classify a slide from its patch features."""

import torch
from monai.inferers import Inferer

from monai_ext.data import InputError
from monai_ext.networks import AttentionMIL

__all__ = ["BagProbabilityInferer"]


class BagProbabilityInferer(Inferer):
    """Compute the (B, classes) probabilities of (B, features, patches) bags.

    Args:
        check_encoder: reject a bag whose statistics indicate another encoder. CLAM's files do not name theirs.
    """

    def __init__(self, check_encoder: bool = False) -> None:
        self.check_encoder = check_encoder

    def __call__(self, inputs: torch.Tensor, network: torch.nn.Module) -> torch.Tensor:  # type: ignore[override]
        if self.check_encoder and isinstance(network, AttentionMIL) and network.detect_other_encoder(inputs).any():
            raise InputError(
                "the features are uncorrelated with the training features, so they come from another encoder; "
                "if it is the same, add --set trust_features=true"
            )
        return network(inputs).softmax(1)
