"""Compute class probabilities for every spectrum of a file."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer

from monai_ext.data import InputError, LazySpectra
from monai_ext.data.datasets.lazy_spectra import CHUNK_VALUES
from monai_ext.data.planning.spectra_axis import MAX_NAMED_PEAKS
from monai_ext.data.readers.spectra.source import sample_indices

__all__ = ["SpectraInferer"]

MIN_CHUNKS_PER_THREAD = 8  # starting the threads costs as much as a few chunks of a small network
PROBED_SPECTRA, PROBED_FOLD = 32, 4.0
MAX_PROBABILITY_CHANGE, MIN_NAMED_FRACTION = 0.1, 0.2


class SpectraInferer(Inferer):
    """Read, preprocess and classify spectra in chunks, so that memory does not grow with the file size.

    For `LazySpectra`, the result is (1, spectra, classes), with NaN for spectra that are empty or rejected, and a
    file that lacks peaks on which the network depends raises `InputError`. For a tensor (..., 1, bins), the result is
    (..., classes).

    On a CPU, each thread processes whole chunks, which stay in its cache from reading to logits. This is faster than
    parallelizing each small operation.

    Args:
        chunk_values: the number of values per chunk on a CPU, in a layer with the network's ``max_channels``. A GPU
            uses 32 times as many. A network's optional ``least_batch`` sets the minimum number of spectra.
    """

    def __init__(self, chunk_values: int = CHUNK_VALUES) -> None:
        self.chunk_values = chunk_values

    def __call__(self, inputs: torch.Tensor | LazySpectra, network: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_cpu = inputs.device.type == "cpu"
        values = self.chunk_values // getattr(network, "max_channels", 1) * (1 if is_cpu else 32)
        bins = len(inputs.axis) if isinstance(inputs, LazySpectra) else inputs.shape[-1]
        values = max(values, bins * getattr(network, "least_batch", 1))
        if isinstance(inputs, LazySpectra):
            probabilities = _classify_chunks(lambda chunk: network(inputs.read(chunk)), inputs.chunks(values), is_cpu)
            probabilities[torch.from_numpy(inputs.is_empty | inputs.is_rejected)] = torch.nan
            _check_missing_peaks(inputs, network)
            return probabilities[None]
        rows = inputs.as_subclass(torch.Tensor).flatten(0, -3)
        probabilities = _classify_chunks(network, rows.split(values // bins), is_cpu)
        return probabilities.reshape(*inputs.shape[:-2], -1)


def _check_missing_peaks(spectra: LazySpectra, network: Any) -> None:
    """Raise `InputError` if the probabilities depend on the unknown heights of the peaks that were imputed."""
    accepted, expected = np.flatnonzero(~(spectra.is_empty | spectra.is_rejected)), spectra.reference.expected_peaks
    if not (expected and len(spectra.missing_peaks) and len(accepted)):
        return
    rows = torch.from_numpy(spectra.resampled(accepted[sample_indices(len(accepted), PROBED_SPECTRA)]))
    bins, rows = expected.bins[spectra.missing_peaks], rows.to(spectra.device).requires_grad_()
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN's LSTM has no gradient in eval mode
        confidences = network((spectra.transform(rows) if spectra.transform else rows)[:, None]).softmax(1).amax(1)
        slopes = torch.autograd.grad(confidences.sum(), rows)[0] * rows.detach()  # by the logarithm of each height
    changes = np.log(PROBED_FOLD) * slopes[:, bins].abs().mean(0).cpu().numpy()
    if np.linalg.norm(changes) > MAX_PROBABILITY_CHANGE:
        named = np.argsort(-changes)[: min(MAX_NAMED_PEAKS, (changes >= MIN_NAMED_FRACTION * changes.max()).sum())]
        raise InputError(
            f"{spectra.source.path}: is missing {len(bins)} of the model's {len(expected.bins)} peaks, and the "
            f"prediction depends on m/z {', '.join(f'{mz:.7g}' for mz in spectra.axis.centres[bins[named]])}; "
            "select the same peaks in all files"
        )


def _classify_chunks(
    compute_logits: Callable[[Any], torch.Tensor], chunks: Sequence, use_threads: bool
) -> torch.Tensor:
    """Return the probabilities of all `chunks`. The first runs alone, to open the file and get the class count."""
    with torch.no_grad():
        thread_count, first_logits = torch.get_num_threads(), compute_logits(chunks[0])
    if len(chunks) == 1:
        return first_logits.softmax(1)
    # Preallocate one tensor: many small ones would fragment the heap.
    logits = first_logits.new_empty(len(chunks), *first_logits.shape)
    logits[0], sizes = first_logits, [len(first_logits)] * len(chunks)

    @torch.no_grad()
    def store_logits(index: int) -> None:
        chunk_logits = compute_logits(chunks[index])
        logits[index, : len(chunk_logits)], sizes[index] = chunk_logits, len(chunk_logits)

    if use_threads and 1 < thread_count < len(chunks) / MIN_CHUNKS_PER_THREAD:
        torch.set_num_threads(1)  # inherited by new threads
        pool = ThreadPoolExecutor(thread_count)
        try:
            list(pool.map(store_logits, range(1, len(chunks))))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)
    else:
        for index in range(1, len(chunks)):
            store_logits(index)
    return logits.flatten(0, 1)[: sum(sizes)].softmax(1)
