"""The logic of Khan's and Bejnordi's methods. The transforms in `classwise` document them."""

from collections.abc import Sequence

import numpy as np

from monai_ext.ops.stain.bejnordi import BejnordiFit, fit_bejnordi, transfer_bejnordi
from monai_ext.ops.stain.khan import KhanFit, fit_khan, transfer_khan
from monai_ext.ops.stain.pixels import convert_to_uint8
from monai_ext.ops.stain.samples import TissuePixels
from monai_ext.transforms.stain.classical_methods import PixelMethod
from monai_ext.transforms.stain.method import Arrays
from monai_ext.utils.arrays import Array, move_to_host

# Fitted to a region of Camelyon17's patient 97, node 3 (CC0).
_LYMPH_NODE_KHAN = KhanFit(
    np.array([[0.5925, 0.2679], [0.7541, 0.902], [0.2831, 0.3385]]),
    np.array([0.3868, 0.5114]),
    np.array(
        [[[0.6083, 1.017, 1.675], [-0.1239, 0.1711, 0.5775]], [[0.0704, 0.3916, 0.832], [-0.0564, 0.3742, 0.7586]]]
    ),
)
_LYMPH_NODE_BEJNORDI = BejnordiFit(
    np.array([12.75, -7.058, 23.37, -8.807]),
    np.array([0.4039, 0.5961]),
    np.array([[-0.05186, 0.4708], [-0.2231, 0.5297]]),
    np.array([-0.6263, -0.5362]),
    np.array(
        [
            [[-0.1953, -0.05401, -0.00081, 0.05625, 0.2914], [-0.1146, -0.033, -0.00404, 0.01779, 0.07657]],
            [[-0.4573, -0.1113, 0.00453, 0.1058, 0.3871], [-0.201, -0.05057, -0.00468, 0.03931, 0.2324]],
        ]
    ),
    np.array([[0.8214, 0.1718], [0.3674, 0.1291]]),
)


class KhanMethod(PixelMethod):
    """`KhanNormalize` for NumPy arrays."""

    method = "khan"
    default_reference = _LYMPH_NODE_KHAN._asdict()

    def fit_pixels(self, pixels: TissuePixels) -> Arrays:
        return fit_khan(np.asarray(pixels))._asdict()

    def transfer(self, tile: Array, source: Arrays) -> Array:
        return transfer_khan(tile, KhanFit(**source), KhanFit(**self.target))


class BejnordiMethod(PixelMethod):
    """`BejnordiNormalize` for NumPy arrays."""

    method = "bejnordi"
    default_reference = _LYMPH_NODE_BEJNORDI._asdict()

    def fit_pixels(self, pixels: TissuePixels, tiles: Sequence[Array] = ()) -> Arrays:
        """Compute the statistics of (3, N) uint8 tissue `pixels`, with the nuclei in the `tiles` that they are from."""
        images = [convert_to_uint8(move_to_host(tile)) for tile in tiles]
        return fit_bejnordi(np.asarray(pixels), images)._asdict()

    def fit_tiles(self, tiles: Sequence[Array]) -> Arrays | None:
        pixels = self.sample_pixels(tiles)
        return None if pixels is None else self.fit_pixels(pixels, tiles)

    def transfer(self, tile: Array, source: Arrays) -> Array:
        return transfer_bejnordi(tile, BejnordiFit(**source), BejnordiFit(**self.target))
