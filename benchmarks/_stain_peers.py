"""The peers' stain normalizers. This script runs in their environment, which lacks monai_ext.

python _stain_peers.py serve REFERENCE                             run the jobs named on standard input
python _stain_peers.py files REFERENCE LIBRARY METHOD INPUT OUT    normalize the files of a directory
"""

import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

METHODS = {
    "torchstain": ("macenko", "reinhard"),
    "tiatoolbox": ("macenko", "reinhard", "vahadane"),
    "stainx": ("macenko", "reinhard"),
    "torch-staintools": ("macenko", "reinhard", "vahadane"),
}
LOADER_OPTIONS = {
    "num_workers": 2,
    "persistent_workers": True,
    "multiprocessing_context": "fork",
}  # lambdas do not pickle


class Peer(NamedTuple):
    """A peer's functions. Only `normalize` is timed, so that layout conversions are excluded."""

    prepare: Callable[[np.ndarray], Any]  # from (H, W, 3) uint8
    normalize: Callable[[Any], Any]
    to_hwc: Callable[[Any], np.ndarray]


def build_peer(library: str, method: str, reference: np.ndarray) -> Peer:
    """Create a peer with its default settings, fitted to an (H, W, 3) uint8 `reference`."""
    if library == "tiatoolbox":
        from tiatoolbox.tools.stainnorm import get_normalizer

        model = get_normalizer(method)
        model.fit(reference.copy())
        return Peer(np.copy, model.transform, np.asarray)
    if library == "torchstain":
        from torchstain import normalizers

        model = getattr(normalizers, f"{method.title()}Normalizer")(backend="torch")
        model.fit(_to_channel_first(reference))
        if method == "macenko":
            return Peer(_to_channel_first, lambda tile: model.normalize(tile, stains=False)[0].byte(), np.asarray)
        return Peer(_to_channel_first, model.normalize, np.asarray)
    if library == "stainx":
        import stainx

        model = getattr(stainx, method.title())(device="cpu").fit(_to_channel_first(reference)[None])
        return Peer(_to_channel_first, lambda tile: model.transform(tile[None])[0], _to_channel_last)
    from torch_staintools.normalizer import NormalizerBuilder

    model = NormalizerBuilder.build(method)
    model.fit(_to_channel_first(reference)[None] / 255)
    return Peer(_to_channel_first, lambda tile: (model(tile[None] / 255)[0].clamp(0, 1) * 255).byte(), _to_channel_last)


def read_rgb(path: str | Path) -> np.ndarray:
    return np.array(Image.open(path).convert("RGB"))


def _to_channel_first(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(image).permute(2, 0, 1).contiguous()


def _to_channel_last(image: torch.Tensor) -> np.ndarray:
    return image.permute(1, 2, 0).numpy()


class _TileDataset(torch.utils.data.Dataset):
    def __init__(self, tiles: list, peer: Peer) -> None:
        self.tiles, self.peer = tiles, peer

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> dict:
        return {"image": self.peer.normalize(self.tiles[index])}


def serve_jobs(reference: str) -> None:
    """Run the JSON job on each line of standard input, and print one line when it completes."""
    replies, sys.stdout = sys.stdout, sys.stderr

    @cache
    def make_job(library: str, method: str, directory: str, loader_copies: int) -> Callable[[], object]:
        if method.endswith("Masker"):
            from tiatoolbox.tools import tissuemask

            overviews = [read_rgb(path)[None] for path in sorted(Path(directory).iterdir())]
            return lambda: [getattr(tissuemask, method)().fit_transform(overview) for overview in overviews]
        peer = build_peer(library, method, read_rgb(reference))
        tiles = [peer.prepare(read_rgb(path)) for path in sorted(Path(directory).iterdir())]
        if loader_copies:
            loader = torch.utils.data.DataLoader(
                _TileDataset(tiles * loader_copies, peer), len(tiles), **LOADER_OPTIONS
            )
            return lambda: sum(1 for _ in loader)
        return lambda: [peer.normalize(tile) for tile in tiles]

    for line in sys.stdin:
        make_job(*json.loads(line))()
        print("done", file=replies, flush=True)


def normalize_directory(reference: str, library: str, method: str, source: str, output: str) -> None:
    peer = build_peer(library, method, read_rgb(reference))
    for path in sorted(Path(source).iterdir()):
        result = peer.to_hwc(peer.normalize(peer.prepare(read_rgb(path))))
        Image.fromarray(result).save(Path(output, path.name), compress_level=1)  # the level that monai_ext uses


if __name__ == "__main__":
    {"serve": serve_jobs, "files": normalize_directory}[sys.argv[1]](*sys.argv[2:])
