"""The semantic model of section 5.3: a segmentation network, and a discriminator on its label statistics."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_ext.networks.points.backbones import PointBackbone, PointCNN
from monai_ext.networks.points.xconv import build_dense_block
from monai_ext.networks.teeth.pose import JawPoseNet
from monai_ext.networks.teeth.rows import unpack_clouds
from monai_ext.ops.teeth.arch import TEETH_PER_JAW

__all__ = ["LayoutDiscriminator", "ToothSegmenter", "label_statistics"]

MIN_MASS = 5.0  # points; below this, a tooth's statistics are scaled toward 0, the value for an absent tooth
UNITS = (20.0,) * 3 + (10.0,) * 3  # scales of the means in mm and of the variances in mm²


def marginalize_jaw(probabilities: Tensor) -> Tensor:
    """Sum `probabilities` (N, 33) over the two jaws into (N, 17): the gingiva and the 16 tooth indices."""
    gingiva, lower, upper = probabilities.split([1, TEETH_PER_JAW, TEETH_PER_JAW], 1)
    return torch.cat([gingiva, lower + upper], 1)


def label_statistics(points: Tensor, probabilities: Tensor) -> Tensor:
    """Return the mean and variance (16, 6) of each tooth's `points` (N, 3), weighted by `probabilities` (N, 17).

    This is Eq. 5.3, normalized by the sum of the probabilities, which the equation omits.
    """
    tooth_probabilities = probabilities[:, 1:].T
    mass = tooth_probabilities.sum(1, keepdim=True)
    weights = tooth_probabilities / mass.clamp_min(1e-6)
    mean = weights @ points
    variance = (weights @ points.square() - mean.square()).clamp_min(0)
    return torch.cat([mean, variance], 1) * (mass / MIN_MASS).clamp_max(1)


class LayoutDiscriminator(nn.Module):
    """Map tooth statistics (B, 16, 6) to the logit that they are real, with an affine T-Net and three layers."""

    def __init__(self, hidden: int = 64) -> None:
        super().__init__()
        self.each_tooth = nn.Sequential(build_dense_block(6, hidden), build_dense_block(hidden, hidden))
        self.to_affine = nn.Linear(hidden, 7 * 6)
        for tensor in self.to_affine.parameters():
            nn.init.zeros_(tensor)
        self.judge = nn.Sequential(
            build_dense_block(6 * TEETH_PER_JAW, hidden), build_dense_block(hidden, hidden), nn.Linear(hidden, 1)
        )

    def forward(self, statistics: Tensor) -> Tensor:
        scaled = (statistics / statistics.new_tensor(UNITS)).asinh()  # outliers make the variance very large
        affine = self.to_affine(self.each_tooth(scaled).amax(1)).view(-1, 7, 6)
        return self.judge((scaled + scaled @ affine[:, :6] + affine[:, 6:]).flatten(1))[:, 0]


class ToothSegmenter(nn.Module):
    """Classify each point by jaw and tooth index. Use `FoveatedInferer` to label a whole scan.

    The input is points (B, 7, N) of position in the arch frame, normal and area. The output is (B, 33, N): the logits
    of the gingiva, the 16 lower and the 16 upper tooth indices. The thesis has no pose network, and 17 classes because
    the jaw is given.

    The ``paper`` preset also departs from the thesis as follows:

    - Lengths are in mm, with the thesis's unit of one standard deviation taken as 24.4 mm, because scaling to unit
      variance would enlarge a half arch. A pose network aligns the scan, and training simulates its error.
    - The backbone's widths and depths are ours. It is a residual U-Net on voxel grids that start at 0.2 mm, with batch
      normalization in the two finest; X starts as the identity, and a final X-Conv transfers the features to the faces.
    - A batch has four foveae instead of one, with which the loss did not fall below that of the class prior.
    - The input includes normals; the thesis has only positions. Model bases and the palatal vault are cropped.
    - Algorithm 3 is one weighted draw without replacement. The loss is computed at a second draw, from the faces.
    - Eq. 5.2 is a weighted mean instead of a sum over 30,000 points. To keep it dominant, as that sum is, the
      adversarial loss has a factor of 0.02.
    - Eq. 5.3 is divided by the sum of the probabilities. The discriminator compresses its input with asinh, and is
      updated in the same step as the segmenter.
    - In Eq. 5.4, the segmenter minimizes -log D, and the regularizer is the logarithm of the product.
    - The dense region of Algorithm 4 is distance < sigma, not kernel < sigma.
    - An epoch is 100 steps. The learning rate follows the bundles' schedule, not a factor of 0.9 per 20,000 steps.

    Args:
        backbone: the point backbone; by default a small `PointCNN`.
        adversary: include the discriminator and the two loss weights of Eq. 5.4, which only training uses.
    """

    def __init__(self, backbone: PointBackbone | None = None, adversary: bool = True) -> None:
        super().__init__()
        self.backbone = backbone = backbone or PointCNN()
        self.pose = JawPoseNet()
        self.head = nn.Sequential(build_dense_block(backbone.out_channels, 64), nn.Linear(64, 2 * TEETH_PER_JAW + 1))
        self.discriminator = LayoutDiscriminator() if adversary else None
        self.lambdas = nn.Parameter(torch.ones(2)) if adversary else None

    def certainty(self, points: Tensor) -> Tensor:
        """Return the probability (B, N) of the most likely tooth at each of `points` (B, 7, N)."""
        return self.predict_teeth(points).amax(1)

    def predict_teeth(self, points: Tensor) -> Tensor:
        """Return the probabilities (B, 32, N) of the lower and then the upper tooth indices at `points` (B, 7, N)."""
        return self(points).softmax(1)[:, 1:]

    def forward(self, points: Tensor, jaws: Any = None) -> Any:
        """Return the logits or, given a batch `jaws` from `collate_jaws`, the input of `FoveatedLoss`."""
        surface, queries = unpack_clouds(points, jaws)
        logits = self.head(self.backbone.at(self.backbone(surface), queries))
        if jaws is None:
            return logits.view(len(points), -1, 2 * TEETH_PER_JAW + 1).mT
        outputs = {"points": logits, "views": self.pose(jaws.views) if len(jaws.views) else None}
        if self.discriminator is None or self.lambdas is None:
            return outputs
        sizes = queries.batch.bincount().tolist()
        one_hot = functional.one_hot(jaws.label, TEETH_PER_JAW + 1).float()
        target, predicted = (
            torch.stack(list(map(label_statistics, queries.pos.split(sizes), probabilities.split(sizes))))
            for probabilities in (one_hot, marginalize_jaw(logits.softmax(1)))
        )
        # One backward pass trains both networks, because each one's loss treats the other as constant.
        detached_parameters = {name: weight.detach() for name, weight in self.discriminator.named_parameters()}
        return outputs | {
            "real_logits": self.discriminator(target),
            "fake_logits": self.discriminator(predicted.detach()),
            "generator_logits": torch.func.functional_call(self.discriminator, detached_parameters, predicted),
            "lambdas": self.lambdas + 0,
        }
