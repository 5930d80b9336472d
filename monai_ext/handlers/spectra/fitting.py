"""Fit a network to its training spectra in closed form."""

from typing import Any

from ignite.engine import Events

from monai_ext.data import SpectrumDataset
from monai_ext.engines.training_state import get_training_state

__all__ = ["ClosedFormFit"]


class ClosedFormFit:
    """Train a network such as `PCALDA` with its ``fit`` method, and stop after one iteration, which logs the loss.

    Args:
        network: a network with a ``fit(spectra, labels)`` method.
        dataset: the training spectra.
    """

    def __init__(self, network: Any, dataset: SpectrumDataset) -> None:
        self.network, self.dataset = network, dataset

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._fit_network)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._stop_training)

    def _fit_network(self) -> None:
        sample = self.dataset.sample()
        self.network.fit(sample["image"], sample["label"])

    def _stop_training(self, engine: Any) -> None:
        state = get_training_state(engine)
        state.max_epochs, state.progress = state.epoch, 1.0
        engine.terminate_epoch()
