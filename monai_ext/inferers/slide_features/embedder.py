"""Run an encoder on the tissue patches of one slide."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.data import InputError, ScaledSlide, SlideFeatures, open_slide
from monai_ext.data.datasets.patch_grid import PatchGrid
from monai_ext.data.identity.file_digests import compute_files_digest, list_input_files
from monai_ext.data.identity.result_record import SAMPLE_COUNT
from monai_ext.data.readers.slides.scaled import check_mpp
from monai_ext.data.writers.slide_features import write_slide_features
from monai_ext.networks import PatchEncoder, load_encoder
from monai_ext.networks.encoders.spec import MAX_INPUT_SIZE, EncoderSource
from monai_ext.utils.files import StrPath
from monai_ext.utils.progress import track_progress

__all__ = ["SlideEmbedder"]

DEFAULT_MPP = 0.5
MIN_TISSUE = 0.1
MAX_READER_COUNT = 8
# Larger batches do not fit a CPU's cache.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 8 * 224**2, 128 * 224**2


class SlideEmbedder:
    """Encodes the tissue patches of slides. Threads read the next patches while the encoder runs.

    Args:
        encoder: a `PatchEncoder` with its weights, or anything that `resolve_encoder` takes.
        patch_size: the side of a patch in pixels at `model_mpp`. By default the encoder's input size.
        model_mpp: the µm per pixel of the patches. By default the encoder's own, or else 0.5.
        min_tissue: the minimum tissue fraction of a patch. With 0, every patch is kept.
        batch_size: patches per forward pass. By default it depends on the device and the input size.
        device: the device for the encoder.

    Attributes:
        provenance: what defines the features; see `SlideFeatures`.
    """

    def __init__(
        self,
        encoder: PatchEncoder | EncoderSource,
        patch_size: int | None = None,
        model_mpp: float | None = None,
        min_tissue: float = MIN_TISSUE,
        batch_size: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        check_mpp(model_mpp)
        if patch_size is not None and patch_size not in range(8, MAX_INPUT_SIZE + 1):
            raise InputError(f"patch_size must be from 8 to {MAX_INPUT_SIZE} pixels, got {patch_size!r}")
        if not (isinstance(min_tissue, int | float) and 0 <= min_tissue <= 1):
            raise InputError(f"min_tissue must be a fraction from 0 to 1, got {min_tissue!r}")
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise InputError(f"batch_size must be a positive integer, got {batch_size!r}")
        encoder = encoder if isinstance(encoder, PatchEncoder) else load_encoder(encoder)
        self.provenance: dict[str, Any] = {
            "encoder": encoder.spec.name,
            "fingerprint": encoder.compute_fingerprint(),
            "feature_count": encoder.feature_count,
            "mpp": model_mpp or encoder.spec.mpp or DEFAULT_MPP,
            "patch_size": int(patch_size or encoder.spec.input_size),
            "min_tissue": min_tissue,
            "spec": encoder.spec.to_dict(),
        }
        self.device = torch.device(device)
        self.encoder = encoder.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        batch_pixels = CPU_BATCH_PIXELS if self.device.type == "cpu" else GPU_BATCH_PIXELS
        self.batch_size = batch_size or max(batch_pixels // encoder.spec.input_size**2, 1)

    def __call__(self, slide: StrPath, mpp: float | None = None) -> SlideFeatures:
        """Return the features of `slide`. `mpp` is that of level 0, used only if the file does not state it."""
        with self._open_grid(slide, mpp) as grid:
            features = np.concatenate(list(self._encode_batches(grid)))
        slide_shape = grid.scaled.slide_shape
        return SlideFeatures(features, grid.coords, self.provenance, grid.footprint, slide_shape, grid.thumbnail)

    def write(self, slide: StrPath, output: StrPath, mpp: float | None = None) -> None:
        """Stream the features of `slide` into the HDF5 file `output`, which appears only when it is complete."""
        record = self.describe_job(slide, mpp)
        with self._open_grid(slide, mpp) as grid, closing(self._encode_batches(grid)) as batches:
            write_slide_features(output, Path(output).stem, grid, batches, record)

    def describe_job(self, slide: StrPath, mpp: float | None = None) -> dict[str, Any]:
        """Return the provenance, with the digest and the resolution of `slide`: all that its features depend on."""
        with open_slide(slide) as opened:
            slide_mpp = ScaledSlide(opened, self.provenance["mpp"], mpp).base_mpp.round(6).tolist()
        digest = compute_files_digest(list_input_files({"image": slide}), SAMPLE_COUNT)
        return self.provenance | {"slide_digest": digest, "slide_mpp": slide_mpp}

    @contextmanager
    def _open_grid(self, slide: StrPath, mpp: float | None) -> Iterator[PatchGrid]:
        with open_slide(slide) as opened:
            scaled = ScaledSlide(opened, self.provenance["mpp"], mpp)
            yield PatchGrid(scaled, self.provenance["patch_size"], self.provenance["min_tissue"])

    def _encode_batches(self, grid: PatchGrid) -> Generator[np.ndarray]:
        path, starts = grid.scaled.slide.path, range(0, len(grid.coords), self.batch_size)
        # On a CPU the encoder needs the cores. A GPU consumes patches faster than one thread decodes them.
        reader_count = 1 if self.device.type == "cpu" else min(torch.get_num_threads(), MAX_READER_COUNT)
        with closing(grid.read_patches(reader_count)) as patches:
            for _, batch in zip(track_progress(starts, path.name), batched(patches, self.batch_size), strict=True):
                with torch.inference_mode():
                    features = self.encoder(torch.from_numpy(np.stack(batch)).to(self.device)).float().cpu().numpy()
                if not np.isfinite(features).all():
                    raise InputError(f"{path}: the encoder returned NaN or infinite features; check its weights")
                yield features
