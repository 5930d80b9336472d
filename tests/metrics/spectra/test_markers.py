import numpy as np
import torch

from monai_ext.metrics import attribute_bins, pool_markers


def test_attributions_sum_to_logit_margin_difference():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    spectra = torch.tensor([[[1.0, 0, 3, 0, 2, 1]], [[0, 2, 3, 1, 0, 1]]])
    attributions, logits = attribute_bins(network, spectra, torch.tensor([0, 1])), network(spectra).detach()
    np.testing.assert_allclose(attributions.sum(1), float((logits[1] - logits[0]).diff()), atol=1e-4)
    assert not attributions[:, [2, 5]].any()


def test_pooling_merges_overlapping_peaks():
    def create_marker(mz, share):
        return {"mz": mz, "share": share, "higher_in": "a", "from_mz": mz - 0.3, "to_mz": mz + 2}

    pooled = pool_markers([[create_marker(900, 0.6), create_marker(500, 0.4)], [create_marker(500.1, 0.5)]])
    assert [(marker["mz"], marker["share"], marker["runs"]) for marker in pooled] == [(500.1, 0.45, 2), (900, 0.3, 1)]
