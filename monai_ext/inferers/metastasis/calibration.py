"""What a trained patch classifier records about its outputs and its valid input."""

from collections.abc import Iterable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch.nn import functional

from monai_ext.data import ScaledSlide, atomic_write, reading
from monai_ext.networks import PatchClassifier
from monai_ext.networks.metastasis.pooled import PooledPatchNet
from monai_ext.utils.builtin_bundles import CALIBRATION
from monai_ext.utils.files import StrPath

__all__ = ["PatchCalibration", "load_patch_calibration"]

MAX_CHANNELS = 256
CROP_SIZE, JPEG_QUALITY = 96, 60
SHRINKAGE = 0.01
NOVELTY_QUANTILE = 0.9
MIN_NOVELTY_RATIO, PATIENT_MARGIN = 1.13, 0.6  # of the median distance
SAMPLE_COUNT, MIN_SAMPLE_COUNT = 48, 8
TEMPERATURE_LIMITS, LOG_TEMPERATURE_STD = (0.25, 4.0), 0.3


@dataclass
class PatchCalibration:
    """A softmax temperature, and a Gaussian of the training tissue's features. The default changes and checks nothing.

    Attributes:
        temperature: the divisor of the logits.
        mean: the (C,) mean of `compute_tissue_features` on training patches.
        whitening: (C, C); it maps a deviation from `mean` to a vector whose length is the Mahalanobis distance.
        max_distance: the distance beyond which a patch is novel.
    """

    temperature: float = 1.0
    mean: torch.Tensor | None = None
    whitening: torch.Tensor | None = None
    max_distance: float = 0.0

    def fit_temperature(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        """Minimize the cross-entropy of held-out (N, classes) `logits`. A prior keeps it near 1 if N is small."""
        from scipy import optimize

        def compute_loss(temperature: float) -> float:
            cross_entropy = functional.cross_entropy(logits.double() / temperature, labels, reduction="sum")
            return cross_entropy.item() + (np.log(temperature) / LOG_TEMPERATURE_STD) ** 2 / 2

        self.temperature = float(optimize.minimize_scalar(compute_loss, bounds=TEMPERATURE_LIMITS).x)

    def fit_tissue(self, training_features: torch.Tensor, held_out_features: torch.Tensor, patient_count: int) -> None:
        """Fit the Gaussian, and set `max_distance` so that at most 10% of `held_out_features` are novel.

        A small `patient_count` of held-out patients understates the variation between slides, so it widens the limit.
        """
        features = training_features.double()
        scale = features.std(0, correction=0) + 1e-3
        variances, axes = torch.linalg.eigh((features / scale).T.cov(correction=0))
        self.mean = features.mean(0).float()
        self.whitening = (axes / scale[:, None] / (variances.clamp(min=0) + SHRINKAGE).sqrt()).float()
        distances = self._compute_distances(held_out_features)
        min_ratio = MIN_NOVELTY_RATIO + PATIENT_MARGIN / patient_count**0.5
        self.max_distance = float(max(distances.quantile(NOVELTY_QUANTILE), min_ratio * distances.median()))

    def measure_novelty(self, slide: ScaledSlide, tissue: np.ndarray, network: PatchClassifier) -> float:
        """Return the fraction of novel patches in a sample of the `tissue` cells; 0 if there are too few to decide."""
        size = get_crop_size(network)
        interior = ndimage.minimum_filter(tissue, size // network.stride | 1, mode="constant")
        cells = np.argwhere(interior if interior.sum() >= MIN_SAMPLE_COUNT else tissue)
        if self.mean is None or len(cells) < MIN_SAMPLE_COUNT:
            return 0.0
        sampled = cells[np.sort(np.random.default_rng(0).choice(len(cells), min(SAMPLE_COUNT, len(cells)), False))]
        corners = sampled * network.stride + (network.stride - size) // 2
        patches = (slide.read((top, left), (size, size), seamless=False) for top, left in corners.tolist())
        distances = self._compute_distances(compute_tissue_features(network, patches))
        return float((distances > self.max_distance).float().mean())

    def save_tissue(self, path: StrPath) -> None:
        """Write the tissue distribution for `load_patch_calibration`."""
        with atomic_write(path) as temporary_path:
            torch.save(
                {"mean": self.mean, "whitening": self.whitening, "max_distance": self.max_distance}, temporary_path
            )

    def _compute_distances(self, features: torch.Tensor) -> torch.Tensor:
        return ((features - self.mean) @ self.whitening).norm(dim=1)  # type: ignore[operator]


def load_patch_calibration(bundle_root: StrPath, temperature: float = 1.0) -> PatchCalibration:
    """Combine a bundle's tissue distribution, if it has one, with `temperature`.

    The temperature is stored in the config instead, because MONAI Deploy builds the inferer without `bundle_root`.
    """
    if not (path := Path(bundle_root, CALIBRATION)).exists():
        return PatchCalibration(temperature)
    with reading(path, "a calibration"):
        return PatchCalibration(temperature, **torch.load(path, weights_only=True))


def get_crop_size(network: PatchClassifier) -> int:
    """Return the patch size for `compute_tissue_features`. A fully convolutional network needs no context for it."""
    members = getattr(network, "members", [network])
    return CROP_SIZE if all(isinstance(member, PooledPatchNet) for member in members) else network.patch_size


@torch.no_grad()
def compute_tissue_features(network: PatchClassifier, patches: Iterable[np.ndarray]) -> torch.Tensor:
    """Return (N, C) features of (3, H, W) uint8 `patches` of `get_crop_size`, on the CPU.

    The patches are JPEG-compressed first, or else the sharpness of a scan would outweigh the type of its tissue.
    """
    # An ensemble's last member is its pretrained one, whose features are the most general.
    network, device = getattr(network, "members", [network])[-1], next(network.parameters()).device
    batches = torch.from_numpy(np.stack(list(map(_compress_patch, patches)))).split(16)
    features = torch.cat([network.describe(batch.to(device)).low[:, :MAX_CHANNELS].float().cpu() for batch in batches])
    return features.sign() * features.abs().sqrt()  # closer to a Gaussian


def _compress_patch(patch: np.ndarray) -> np.ndarray:
    Image.fromarray(np.moveaxis(patch, 0, -1)).save(encoded := BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return np.moveaxis(np.asarray(Image.open(encoded)), -1, 0)
