"""An evaluator for cases of any size, in which an invalid file does not stop the other cases."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from ignite.engine import Events
from monai.data import Dataset
from monai.engines import Evaluator
from monai.inferers import SimpleInferer

from monai_ext.data import InputError
from monai_ext.engines.input_grid import restore_input_grid
from monai_ext.utils.distributed import barrier, gather_by_index, is_local_index
from monai_ext.utils.errors import describe_input_error

__all__ = ["CaseEvaluator"]

HEAP_BLOCK_BYTES = 31 * 2**20  # glibc ignores a block above 32 MiB


class CaseEvaluator(Evaluator):
    """Load, predict and postprocess one case per iteration.

    ``state.batch`` is the case's index, and ``state.output`` its dictionary with ``pred`` added, or None if the
    case raised `InputError`. The messages are collected in `faults` and raised together after the last case.

    Under ``torchrun``, the cases are sharded across ranks, and the output is None for another rank's case.

    Args:
        device: the device for the network.
        dataset: has the cases in ``data`` and their preprocessing in ``transform``.
        network: the model.
        inferer: called with a batch of one image and the network.
        postprocessing: a dictionary transform.
        val_handlers: Ignite handlers.
        ensemble: additional evaluators, with separate preprocessing, whose predictions are averaged with this one's.
    """

    def __init__(
        self,
        device: torch.device | str,
        dataset: Dataset,
        network: torch.nn.Module,
        inferer: Callable[..., torch.Tensor] | None = None,
        postprocessing: Callable[[dict], dict] | None = None,
        val_handlers: Sequence | None = None,
        ensemble: Sequence["CaseEvaluator"] = (),
    ) -> None:
        self.dataset = dataset
        self.network = network.to(device)
        self.inferer = inferer or SimpleInferer()
        self.postprocessing = postprocessing
        self.ensemble = ensemble
        self.faults: list[str] = []
        self._local_errors: dict[int, str] = {}
        super().__init__(device, range(len(dataset)), val_handlers=val_handlers, decollate=False)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._gather_errors)

    def predict(self, case: dict) -> dict[str, Any]:
        """Return the preprocessed `case` with this network's raw ``pred``, both on the grid of the input file."""
        item = dict(self.dataset.transform(case))
        # Switching modes visits every module, so `run` does it once for all cases.
        with self.mode(self.network) if self.network.training else torch.no_grad():
            item["pred"] = self.inferer(item["image"][None].to(self.state.device), self.network)[0]
        return restore_input_grid(item, case, self.dataset.transform)

    def process(self, case: dict) -> dict[str, Any]:
        """Return `case` with ``pred`` averaged over the ensemble and postprocessed."""
        item = self.predict(case)
        for member in self.ensemble:
            item["pred"] += member.predict(case)["pred"]
        if self.ensemble:
            item["pred"] /= len(self.ensemble) + 1
        return item if self.postprocessing is None else self.postprocessing(item)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self.faults, self._local_errors = [], {}
        # Freeing one large block raises glibc's trim threshold, as mallopt(3) describes. Otherwise the heap shrinks
        # after each small case, and its page faults take a tenth of the time.
        torch.empty(HEAP_BLOCK_BYTES, dtype=torch.uint8)
        with self.mode(self.network):
            super().run(global_epoch)
        barrier()  # torchrun kills all ranks when one fails, possibly before the results are written
        if self.faults:
            raise InputError.from_faults(f"{len(self.dataset) - len(self.faults)} cases done", self.faults)

    def _gather_errors(self) -> None:
        self.faults = list(gather_by_index(self._local_errors).values())

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        if not is_local_index(batchdata):
            return None
        case = self.dataset.data[batchdata]
        try:
            return self.process(case)
        except Exception as error:
            self._local_errors[batchdata] = describe_input_error(error, case)
            return None
