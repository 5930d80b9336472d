from unittest import mock

import numpy as np
import pytest
import torch
from monai.data import Dataset
from torch import nn

from monai_ext.data import SlideHeatmap
from monai_ext.data.datasets.slide_labels import SlideTruth
from monai_ext.engines import CaseEvaluator
from monai_ext.handlers import FeatureEmbedding, PatchFeatureEmbedding, SpectraFeatureEmbedding
from monai_ext.networks import AttentionMIL, extract_features


def collect_samples(embedding, cases, network, postprocessing=None):
    """Evaluate `cases`, and return the features and the labels that `embedding` plots."""
    evaluator = CaseEvaluator("cpu", Dataset(cases, dict), network, postprocessing=postprocessing)
    embedding.attach(evaluator)
    evaluator.run()
    with mock.patch("monai_ext.handlers.feature_embedding.plot_feature_embedding") as plot:
        assert list(embedding.plot_figures().values()) == [plot.return_value]
    return plot.call_args.args[:2]


def test_cases_are_sampled_by_class_and_long_features_are_pooled():
    cases = [{"image": torch.full([2**15], float(index < 3)), "label": "ab"[index < 3]} for index in range(50)]
    features, labels = collect_samples(FeatureEmbedding(["A", "B"], 10), cases, nn.Linear(2**15, 2))
    assert np.bincount(labels).tolist() == [7, 3]
    np.testing.assert_array_equal(features, np.tile(labels[:, None], 2**14))


def test_unlabeled_and_rejected_spectra_are_not_sampled():
    labels, probabilities = np.tile([-1, 0, 1, 1], 10), torch.tensor([0, 0, 0, torch.nan]).repeat(10)[:, None]
    case = {"image": torch.arange(40.0).reshape(40, 1, 1) % 4, "label": labels}
    embedding, network = SpectraFeatureEmbedding("ab", 12), nn.Linear(1, 2)
    features, labels = collect_samples(embedding, [case] * 2, network, lambda item: item | {"pred": probabilities})
    assert sorted(zip(features[:, 0], labels, strict=True)) == [(1, 0)] * 6 + [(2, 1)] * 6


def test_slide_patches_have_label_of_their_center():
    mask, tissue = np.zeros((20, 40), bool), np.ones((10, 20), bool)
    mask[:, 30:], tissue[:5] = True, False
    heatmap = SlideHeatmap(np.zeros(tissue.shape), tissue, np.array([16.0, 16.0]), np.ones(2), (160, 320))
    slide = {"heatmap": heatmap, "image": "slide.tif", "truth": SlideTruth(mask, np.array([8.0, 8.0]))}
    embedding = PatchFeatureEmbedding(["normal", "tumor"], lambda patch: {"image": patch["centre"]}, 96)
    centers, labels = map(np.array, zip(*embedding.sample_inputs(slide, 20), strict=True))
    assert labels.sum() == 10
    assert (centers[:, 0] > 80).all()
    np.testing.assert_array_equal(centers[:, 1] > 240, labels)
    assert not list(embedding.sample_inputs(slide | {"truth": None}, 20))


@pytest.mark.parametrize("pooling", ["att", "mean"])
def test_bag_features_are_attention_weighted_mean(pooling):
    network, bags = AttentionMIL(6, 2, pooling=pooling).eval(), torch.randn(3, 6, 9)
    expected = (bags * network.compute_attention(bags)[:, None]).sum(2)
    torch.testing.assert_close(extract_features(network, bags), expected)
