import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import WeightedRandomSampler

from monai_ext.handlers import HardExampleMining, false_positive_peak


def test_difficulty_is_maximum_over_samples_and_ignores_negative_index():
    sampler = WeightedRandomSampler(torch.ones(4), 4)
    mining = HardExampleMining(sampler, lambda pred, label: pred, share=0.5, hardest=0.25, after=0)
    engine = Engine(lambda engine, batch: batch)
    mining.attach(engine)
    engine.run([{"index": torch.tensor([1, 1, 2, -1, 1]), "pred": torch.tensor([0.1, 0.8, 0.5, 9, 0]), "label": None}])
    assert sampler.weights.tolist() == [0.125, 0.625, 0.125, 0.125]


def test_false_positive_peak_is_maximum_probability_without_foreground():
    probabilities = torch.tensor([[[0.1, 0.7]], [[0.9, 0.2]]])
    logits, labels = torch.stack([1 - probabilities, probabilities], 1).log(), torch.tensor([[[0, 0]], [[0, 0.3]]])
    assert false_positive_peak(logits, labels).tolist() == pytest.approx([0.7, 0])


def test_hard_examples_are_upweighted_after_start_progress():
    sampler = WeightedRandomSampler(torch.ones(10), 10)
    difficulty = torch.tensor([0, 0, 0, 5, 0, 0, 0, 2, 0, 0.0])
    engine = Engine(lambda engine, batch: {"pred": difficulty[batch["index"]], "label": None})
    HardExampleMining(sampler, lambda pred, label: pred, share=0.5, hardest=0.3, after=0.9).attach(engine)
    weights = []
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: weights.append(sampler.weights.tolist()))
    engine.run([{"index": torch.arange(10)}], max_epochs=2)
    assert weights[0] == [1] * 10
    assert weights[1] == pytest.approx([0.3 if hard else 0.05 for hard in difficulty])
