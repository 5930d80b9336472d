"""Fit a slide classifier's class offsets on slides that it is not trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Events

from monai_ext.data import read_slide_features, split_cases
from monai_ext.networks import AttentionMIL

__all__ = ["SlideCalibrator"]

MIN_TRAINING_PATIENTS = 10  # per class, before a fifth of them is withheld


class SlideCalibrator:
    """Call `AttentionMIL.fit_offsets` before each validation. Attach it to the validation engine.

    Args:
        network: the classifier. Any other type than `AttentionMIL` is left unchanged.
        split: the ``train`` and ``val`` cases, with a feature file in ``features`` and a class name in ``label``.
        classes: the class names.
        select: fit on the validation cases. Otherwise a fifth of the training patients is withheld for it, provided
            that every class has at least ten.
        seed: the seed that chooses the withheld patients.

    Attributes:
        training_cases: the cases that remain for training.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        split: Mapping[str, Sequence[dict]],
        classes: Sequence[str],
        select: bool = True,
        seed: int = 0,
    ) -> None:
        self.network, self._indices = network, {name.casefold(): index for index, name in enumerate(classes)}
        self.training_cases, self.cases = split["train"], split["val"] if select else []
        if (
            not select
            and isinstance(network, AttentionMIL)
            and self._count_patients(split["train"]) >= MIN_TRAINING_PATIENTS
        ):
            parts = split_cases(split["train"], fold="1/5", seed=seed)
            if all(map(self._count_patients, parts.values())):
                self.training_cases, self.cases = parts["train"], parts["val"]

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._fit_offsets)

    def _count_patients(self, cases: Sequence[dict]) -> int:
        """Return the number of patients of the rarest class."""
        return min(
            len({case["patient"] for case in cases if case["label"].casefold() == name}) for name in self._indices
        )

    def _fit_offsets(self) -> None:
        if isinstance(self.network, AttentionMIL):
            slides = (read_slide_features(case["features"], with_thumbnail=False) for case in self.cases)
            labels = [self._indices[case["label"].casefold()] for case in self.cases]
            self.network.fit_offsets((torch.from_numpy(slide.features).T for slide in slides), labels)
