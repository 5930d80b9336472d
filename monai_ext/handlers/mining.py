"""Sample hard training examples more often."""

from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Events
from torch.utils.data import WeightedRandomSampler

from monai_ext.engines.training_state import get_training_state, keep_across_restarts

__all__ = ["HardExampleMining", "false_positive_peak"]


def false_positive_peak(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the peak foreground probability per sample of `logits` (B, 2, ...), or 0 if its label has foreground."""
    return (logits[:, 1] - logits[:, 0]).flatten(1).amax(1).sigmoid() * (labels.flatten(1).amax(1) == 0)


class HardExampleMining:
    """Track the difficulty of each training example, and sample the hardest more often in the next epoch.

    Batches must contain the dataset index of each sample under ``index``. The difficulty of an example with several
    samples is their maximum, and a sample with a negative index is ignored.

    Args:
        sampler: the sampler of the training loader. Its weights at construction are the base weights.
        difficulty: maps the batch's ``pred`` and ``label`` to one number per sample. An example with difficulty 0 is
            never mined, so a count of false positives gives bootstrapping on false positives alone.
        share: the sampling probability that is reassigned to the hard examples.
        hardest: the fraction of the examples that counts as hard.
        after: the progress of the run at which mining starts. Early in training, every example is hard.
    """

    def __init__(
        self,
        sampler: WeightedRandomSampler,
        difficulty: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        share: float = 0.2,
        hardest: float = 0.2,
        after: float = 0.2,
    ) -> None:
        if not (0 <= share <= 1 and 0 < hardest <= 1):
            raise ValueError(f"share must be in [0, 1] and hardest in (0, 1], got {share} and {hardest}")
        self.sampler = sampler
        self.difficulty = difficulty
        self.share, self.hardest, self.after = share, hardest, after
        self.base_weights = sampler.weights / sampler.weights.sum()
        self.scores = torch.full_like(self.base_weights, torch.nan)
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    def attach(self, engine: Any) -> None:
        keep_across_restarts(engine, "mining", self)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._record_difficulties)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._update_weights)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"scores": self.scores, "weights": self.sampler.weights}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.scores, self.sampler.weights = state["scores"], state["weights"]

    @torch.no_grad()
    def _record_difficulties(self, engine: Any) -> None:
        # Scores matter only between epochs, and reading them after each step would synchronize a GPU.
        difficulties = self.difficulty(*(_get_batched_value(engine.state.output, key) for key in ("pred", "label")))
        self._pending.append((_get_batched_value(engine.state.batch, "index").clone(), difficulties.clone()))

    def _update_scores(self, index: torch.Tensor, difficulties: torch.Tensor) -> None:
        samples = difficulties.to(self.scores)[index >= 0]
        index, example = index[index >= 0].unique(return_inverse=True)
        previous_scores = self.scores[index]
        batch_scores = previous_scores.scatter_reduce(0, example, samples, "amax", include_self=False)
        # A moving average, since one extreme augmentation does not make an example hard.
        self.scores[index] = torch.where(
            previous_scores.isnan(), batch_scores, 0.7 * previous_scores + 0.3 * batch_scores
        )

    def _update_weights(self, engine: Any) -> None:
        for index, difficulties in self._pending:
            self._update_scores(index, difficulties)
        self._pending.clear()
        progress = get_training_state(engine).progress
        if (engine.state.epoch / engine.state.max_epochs if progress is None else progress) < self.after:
            return
        scores, hard_indices = self.scores.nan_to_num().topk(max(1, round(self.hardest * len(self.scores))))
        hard_indices = hard_indices[scores > 0]
        weights = self.base_weights.clone()
        if len(hard_indices):
            weights *= 1 - self.share
            weights[hard_indices] += self.share / len(hard_indices)
        self.sampler.weights = weights


def _get_batched_value(items: Any, key: str) -> Any:
    """Return `key` of ``state.batch`` or ``state.output``, stacked again if the engine has decollated it."""
    return torch.stack([torch.as_tensor(item[key]) for item in items]) if isinstance(items, list) else items[key]
