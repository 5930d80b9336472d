"""The training step of the stain GAN, as one loss."""

import torch
from torch.func import functional_call
from torch.nn.functional import softplus

from monai_ext.networks.stain.gan import StainGAN

__all__ = ["StainGANLoss"]


class StainGANLoss:
    """Eq. 3.2 of the thesis and its reconstruction loop.

    The discriminator term has gradients only for the discriminator, and the other terms have none for it. One
    optimizer over the whole `StainGAN` therefore trains all three networks in any supervised trainer. The generator
    uses the non-saturating adversarial loss.

    Args:
        network: the model whose output is passed to the loss.
        adversarial_weight: weight of the generator's adversarial term.
        information_weight: weight of the mutual information between a sampled color system and the generated image.
            Its lower bound uses a Gaussian of fixed variance, which makes it a squared error.
        reconstruction_weight: weight of the squared error of an image regenerated from its estimated color system.
    """

    def __init__(
        self,
        network: StainGAN,
        adversarial_weight: float = 0.1,
        information_weight: float = 1.0,
        reconstruction_weight: float = 10.0,
    ) -> None:
        self.network = network
        self.weights = {
            "discriminator": 1.0,
            "adversarial": adversarial_weight,
            "information": information_weight,
            "reconstruction": reconstruction_weight,
        }

    def __call__(self, classes: torch.Tensor, rgb: torch.Tensor) -> torch.Tensor:
        """Compute the loss of (B, K, H, W) `classes` for (B, 3, H, W) `rgb`, uint8 or in [0, 1]."""
        return torch.stack([self.weights[name] * term for name, term in self.terms(classes, rgb).items()]).sum()

    def terms(self, classes: torch.Tensor, rgb: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the four unweighted loss terms by name."""
        network = self.network
        with torch.autocast(rgb.device.type, enabled=False):  # least squares needs full precision
            pixel_weights = network.pixel_weights(rgb)
            classes, real = classes.float() * pixel_weights, network.to_space(rgb) * pixel_weights
            sampled_systems = network.draw_colour_systems(len(rgb))
            generated = network.paint(classes, sampled_systems)
            reconstructed = network.paint(classes, network.read_colour_system(real, classes))
            real_pair, generated_pair = torch.cat([real, classes], 1), torch.cat([generated, classes], 1)
            real_logits, generated_logits = network.discriminator(
                torch.cat([real_pair, generated_pair]).detach()
            ).chunk(2)
            frozen = {name: value.detach() for name, value in network.discriminator.named_parameters()}
            return {
                "discriminator": (softplus(-real_logits) + softplus(generated_logits)).mean(),
                "adversarial": softplus(-functional_call(network.discriminator, frozen, generated_pair)).mean(),
                "information": (network.read_colour_system(generated, classes) - sampled_systems)
                .square()
                .sum(2)
                .mean(),
                "reconstruction": (reconstructed - real).square().sum() / pixel_weights.sum().clamp_min(1),
            }
