"""Run a patch classifier on patches, or block by block on a whole slide."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from tempfile import TemporaryFile, gettempdir
from typing import IO

import numpy as np
import torch
from monai.inferers import Inferer
from monai.networks import eval_mode
from monai.utils import convert_to_tensor

from monai_ext.data import InputError, ScaledSlide, SlideHeatmap, open_slide
from monai_ext.data.datalist.patch_classes import CLASSES, find_tumor_classes
from monai_ext.data.datasets.slide_labels import TUMOR_FRACTION
from monai_ext.data.readers.slides.slide import Window
from monai_ext.data.readers.slides.tissue import compute_tissue_grid
from monai_ext.inferers.metastasis.calibration import PatchCalibration
from monai_ext.networks import PatchClassifier, adapt_patch_classifier
from monai_ext.networks.metastasis.base import list_orientations, pad_by_mirroring
from monai_ext.ops import select_features
from monai_ext.transforms import StainNormalizer
from monai_ext.transforms.metastasis.load import NormalizedSlide
from monai_ext.utils.files import StrPath
from monai_ext.utils.prefetch import prefetch_results
from monai_ext.utils.progress import track_progress

__all__ = ["PatchProbabilityInferer", "SlideHeatmapInferer"]

MAX_CELLS = 25_000_000
MAX_READER_COUNT = 8
SAMPLED_BLOCK_SIDE = 64
CHUNK_ROW_COUNT = 2**14


class PatchProbabilityInferer(Inferer):
    """Compute the (B, classes) probabilities for (B, 3, H, W) patches with values from 0 to 255.

    A patch smaller than the network's is padded by reflection. A larger one is covered with sliding windows and gets
    the 80th percentile of their probabilities, which matches the label rule of a tumor fraction above 20%.
    With more than two classes, it gets their mean.

    Args:
        orientations: average over the eight rotations and reflections of each patch.
        patch_size: the input size of a network that is not a `PatchClassifier`; see `adapt_patch_classifier`.
        calibration: provides the softmax temperature.
    """

    def __init__(
        self, orientations: bool = False, patch_size: int = 96, calibration: PatchCalibration | None = None
    ) -> None:
        self.orientations, self.patch_size = orientations, patch_size
        self.calibration = calibration or PatchCalibration()

    def __call__(self, inputs: torch.Tensor, network: torch.nn.Module) -> torch.Tensor:  # type: ignore[override]
        network, results = adapt_patch_classifier(network, self.patch_size), []
        for patch in convert_to_tensor(inputs, track_meta=False):
            size, stride = network.patch_size, network.stride
            shape = [size + max(side - size, 0) // stride * stride for side in patch.shape[1:]]
            if max(shape) > size:
                region = pad_by_mirroring(patch, shape)
                views = list_orientations(region) if self.orientations else [region]
                logits = torch.stack([network.describe_region(view.contiguous()).logits for view in views])
            elif self.orientations:
                logits = network.classify_orientations(patch)[:, None]
            else:
                logits = network.describe(pad_by_mirroring(patch, shape)[None]).logits[:, None]
            probabilities = (logits / self.calibration.temperature).softmax(2)
            if probabilities.shape[2] == 2:
                tumor = probabilities[..., 1].quantile(1 - TUMOR_FRACTION, dim=1, keepdim=True)
                probabilities = torch.stack([1 - tumor, tumor], 2)
            results.append(probabilities.mean((0, 1)))
        return torch.stack(results)


class SlideHeatmapInferer:
    """Classify the patch around each tissue cell of a slide. Background is skipped, and reading overlaps computing.

    Args:
        mpp: the network's µm per pixel.
        features: the number of channels per descriptor to keep for the CRF; 0 keeps none. Until they are selected, all
            channels are buffered in a temporary file, at 1.6 kB per tissue cell.
        block: the longest side of a block, in cells. It changes the speed, not the result.
        patch_size: the input size of a network that is not a `PatchClassifier`; see `adapt_patch_classifier`.
        calibration: provides the softmax temperature and the distribution of the training tissue.
        max_novelty: a slide is rejected if a larger fraction of its tissue is unlike the training tissue.
        normalizer: normalizes the stains, with one estimate per slide.
        normalizer_tile_size: estimate the stains of each tile of this size instead, as for patch files.
        classes: the names of the network's outputs.
        tumor_classes: the classes whose probabilities add up to the tumor probability; see `find_tumor_classes`.
    """

    def __init__(
        self,
        mpp: float,
        features: int = 0,
        block: int = 128,
        patch_size: int = 96,
        calibration: PatchCalibration | None = None,
        max_novelty: float = 0.5,
        normalizer: StainNormalizer | None = None,
        normalizer_tile_size: int | None = None,
        classes: Sequence[str] = CLASSES,
        tumor_classes: Sequence[str] | None = None,
    ) -> None:
        self.mpp, self.features, self.block, self.patch_size = mpp, features, block, patch_size
        self.calibration, self.max_novelty, self.normalizer = calibration or PatchCalibration(), max_novelty, normalizer
        self.normalizer_tile_size, self.classes = normalizer_tile_size, tuple(classes)
        self._tumor_indices = list(map(self.classes.index, find_tumor_classes(classes, tumor_classes)))

    def __call__(
        self,
        path: StrPath,
        network: torch.nn.Module,
        slide_mpp: float | None = None,
        max_pixels: float = math.inf,
        seed: int = 0,
    ) -> SlideHeatmap:
        """Return the heatmap of the slide `path`.

        Args:
            path: the slide file.
            network: the patch classifier.
            slide_mpp: the µm per pixel of level 0, used only if the file does not state it.
            max_pixels: stop after this many pixels of tissue, in random blocks. The rest counts as background.
            seed: the seed of the selection of blocks.
        """
        network, device = adapt_patch_classifier(network, self.patch_size), next(network.parameters()).device
        with open_slide(path) as slide, eval_mode(network), TemporaryFile() as low_file, TemporaryFile() as high_file:
            scaled = NormalizedSlide(slide, self.mpp, slide_mpp, self.normalizer, self.normalizer_tile_size)
            shape = tuple(math.ceil(side / network.stride) for side in scaled.shape)
            step = scaled.scale * network.stride
            if math.prod(shape) > MAX_CELLS:
                height, width = scaled.base_mpp * slide.shape / 1000
                raise InputError(
                    f"{path}: {width:.0f} x {height:.0f} mm exceeds the limit of {MAX_CELLS:,} heatmap cells; check mpp"
                )
            tissue, tumor = compute_tissue_grid(slide, step, shape), np.zeros(shape, np.float32)
            if max_pixels < math.inf:
                tissue = _sample_blocks(tissue, max_pixels / network.stride**2, seed)
            class_maps = {name: np.zeros(shape, np.float16) for name in self.classes if self.classes != CLASSES}
            cell_indices = []
            for window, region in self._read_regions(scaled, tissue, network, device):
                pixels = torch.from_numpy(region).to(device)
                description = network.describe_region(pixels, torch.from_numpy(tissue[window]))
                probabilities = (description.logits / self.calibration.temperature).softmax(1).cpu().numpy()
                tumor[window][tissue[window]] = probabilities[:, self._tumor_indices].sum(1).clip(max=1)
                for index, class_map in enumerate(class_maps.values()):
                    class_map[window][tissue[window]] = probabilities[:, index]
                if self.features:
                    rows, columns = np.nonzero(tissue[window])
                    cell_indices.append((rows + window[0].start) * shape[1] + columns + window[1].start)
                    _write_descriptors(low_file, description.low)
                    _write_descriptors(high_file, description.high)
            low, high = (
                self._select_channels(file, np.concatenate(cell_indices), tumor) if cell_indices else None
                for file in (low_file, high_file)
            )
            rejection = self._find_rejection(scaled, tissue, network)
        geometry = step, scaled.base_mpp, slide.shape
        return SlideHeatmap(tumor, tissue, *geometry, low, high, slide.origin, class_maps or None, rejection)

    def _find_rejection(self, slide: ScaledSlide, tissue: np.ndarray, network: PatchClassifier) -> str | None:
        """Return the reason why `slide` cannot be staged, or None."""
        if not tissue.any():
            return "no H&E tissue detected"
        if (novelty := self.calibration.measure_novelty(slide, tissue, network)) > self.max_novelty:
            return (
                f"out of distribution: {novelty:.0%} of the tissue is unlike the training tissue "
                f"(max_novelty={self.max_novelty:g}); check the organ, the stain and the resolution"
            )
        return None if self._tumor_indices else "the run has no tumor class; set tumor_classes"

    def _read_regions(
        self, slide: ScaledSlide, tissue: np.ndarray, network: PatchClassifier, device: torch.device
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield each window of grid cells that contains tissue, with the pixels that its patches cover."""
        margin = network.patch_size - network.stride

        def read_window(window: Window) -> np.ndarray:
            top, left = (part.start * network.stride - margin // 2 for part in window)
            height, width = ((part.stop - part.start) * network.stride + margin for part in window)
            return slide.read((top, left), (height, width))

        windows = list(_compute_tissue_windows(tissue, self.block, margin / network.stride))
        # On a CPU the network needs the cores. A GPU consumes blocks faster than one thread decodes them.
        reader_count = 1 if device.type == "cpu" else min(torch.get_num_threads(), MAX_READER_COUNT)
        with ThreadPoolExecutor(reader_count) as reader:
            regions = prefetch_results(reader, read_window, windows, reader_count + 1)
            yield from zip(track_progress(windows, slide.slide.path.name), regions, strict=True)

    def _select_channels(self, file: IO[bytes], cells: np.ndarray, tumor: np.ndarray) -> np.ndarray:
        """Read the channels of `file` that `select_features` selects for `tumor`, with `cells` in row-major order."""
        spooled = np.memmap(file, np.float16, "r").reshape(len(cells), -1)
        channels = np.asarray(select_features(spooled.T, tumor.ravel()[cells], self.features))
        # Read in chunks: the pages of a memory map would all stay resident.
        file.seek(0)
        chunks = iter(lambda: file.read(CHUNK_ROW_COUNT * spooled[0].nbytes), b"")
        parts = [np.frombuffer(chunk, np.float16).reshape(-1, spooled.shape[1])[:, channels] for chunk in chunks]
        return np.concatenate(parts)[np.argsort(cells)].T


def _write_descriptors(file: IO[bytes], descriptors: torch.Tensor) -> None:
    try:
        file.write(descriptors.half().cpu().numpy().tobytes())
        file.flush()
    except OSError as error:
        raise InputError(
            f"{gettempdir()}: cannot write the CRF descriptors ({error.strerror}); "
            "set TMPDIR to another directory, or add --set use_crf=false"
        ) from error


def _sample_blocks(tissue: np.ndarray, cell_count: float, seed: int) -> np.ndarray:
    """Return the `tissue` of random blocks, just enough of them to have `cell_count` cells."""
    sampled = np.zeros_like(tissue)
    windows = list(_compute_tissue_windows(tissue, SAMPLED_BLOCK_SIDE, SAMPLED_BLOCK_SIDE))
    for index in np.random.default_rng(seed).permutation(len(windows)):
        sampled[windows[index]] = tissue[windows[index]]
        if (cell_count := cell_count - tissue[windows[index]].sum()) <= 0:
            break
    return sampled


def _compute_tissue_windows(tissue: np.ndarray, block: int, halo: float) -> Iterator[Window]:
    """Yield windows of at most `block` cells per side that cover all `tissue` and little background.

    The cost of a window is its area after adding `halo` cells to its height and width.
    """

    def split_window(top: int, left: int, height: int, width: int) -> tuple[float, list[Window]]:
        block_tissue = tissue[top : top + height, left : left + width]
        if not block_tissue.any():
            return 0, []
        rows, columns = (np.flatnonzero(block_tissue.any(axis)).tolist() for axis in (1, 0))
        top, height = top + rows[0], rows[-1] + 1 - rows[0]
        left, width = left + columns[0], columns[-1] + 1 - columns[0]
        unsplit = (height + halo) * (width + halo), [(slice(top, top + height), slice(left, left + width))]
        if height * width - np.count_nonzero(block_tissue) <= halo * (min(height, width) + halo):
            return unsplit  # the halo of a split would cost more than the background
        if height > width:
            halves = (top, left, height // 2, width), (top + height // 2, left, height - height // 2, width)
        else:
            halves = (top, left, height, width // 2), (top, left + width // 2, height, width - width // 2)
        (first_cost, first), (second_cost, second) = (split_window(*half) for half in halves)
        return min(unsplit, (first_cost + second_cost, first + second), key=lambda choice: choice[0])

    for top, left in product(*(range(0, side, block) for side in tissue.shape)):
        yield from split_window(top, left, block, block)[1]
