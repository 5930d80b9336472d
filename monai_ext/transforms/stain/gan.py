"""Stain normalization by an InfoGAN that colorizes the lightness channel."""

from collections.abc import Sequence

import torch
from monai.config import KeysCollection

from monai_ext.networks.stain.gan import StainGAN
from monai_ext.ops.stain.pixels import find_tissue_pixels
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.stain.base import Arrays, Reference
from monai_ext.transforms.stain.learned import ColorMap, LearnedNormalizer
from monai_ext.utils.files import StrPath

__all__ = ["GANNormalize", "GANNormalized"]

WINDOW_SIZE = 299  # the size of the thesis's training patches


class GANNormalize(LearnedNormalizer):
    """Colorize each tissue class with the color system that a `StainGAN` estimates from the reference.

    Unlike the thesis, it also fits the source, to center its lightness, and preserves the background. See
    `LearnedNormalizer` for the arguments.
    """

    method = "gan"
    model = StainGAN
    network: StainGAN

    def describe(self, tiles: Sequence[torch.Tensor], classes: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        if not self.network.conv_auxiliary:
            return super().describe(tiles, classes)
        # Convolutions need contiguous windows, not a pixel sample. Each window is weighted by its tissue area.
        systems, tissue_counts = [], []
        for tile, tile_classes in zip(tiles, classes, strict=True):
            for rgb, window_classes in zip(_split_windows(tile), _split_windows(tile_classes), strict=True):
                weights = self.network.pixel_weights(rgb)
                systems.append(self.network.describe(rgb, window_classes, weights)["colour_system"])
                tissue_counts.append(find_tissue_pixels(rgb).sum())
        fractions = torch.stack(tissue_counts) / sum(tissue_counts)
        return {"colour_system": torch.tensordot(fractions, torch.stack(systems), 1)}

    def recolouring(self, source: Arrays, device: torch.device) -> ColorMap:
        network = self.network
        system = self.target["colour_system"] - (source["colour_system"] if network.keep_residual else 0)
        systems = torch.tensor(system[None], dtype=torch.float32, device=device)

        def map_colors(pixels: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
            generated = network.paint(classes, systems)
            return network.from_space(generated + network.to_space(pixels) if network.keep_residual else generated)

        return map_colors


class GANNormalized(DictionaryTransform):
    """Dictionary form of `GANNormalize`."""

    def __init__(
        self,
        keys: KeysCollection,
        reference: Reference | None = None,
        network: StainGAN | None = None,
        weights: StrPath | None = None,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, GANNormalize(reference, network, weights, max_value), allow_missing_keys)


def _split_windows(image: torch.Tensor) -> list[torch.Tensor]:
    """Split a (C, H, W) image into (1, C, h, w) windows with sides of about `WINDOW_SIZE` pixels."""
    rows, columns = (max(1, round(size / WINDOW_SIZE)) for size in image.shape[1:])
    return [window[None] for band in image.tensor_split(rows, 1) for window in band.tensor_split(columns, 2)]
