import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from monai_ext.inferers import SpectraInferer
from monai_ext.networks import PCALDA
from tests.networks.spectra.cases import BINS


@pytest.mark.parametrize(("classes", "counts"), [(2, [8]), (3, [8]), (3, [4, 20, 57, 100])])
def test_pca_lda_matches_mean_of_scikit_learn_models(classes, counts):
    images, labels = torch.randn(60, 1, BINS), torch.arange(60) % classes
    network = PCALDA(BINS, classes, counts)
    network.fit(images, labels)
    scores = [PCA(count, svd_solver="full").fit_transform(images[:, 0].double()) for count in counts[:2]]
    logits = np.mean(
        [
            LinearDiscriminantAnalysis().fit(component_scores, labels).predict_log_proba(component_scores)
            for component_scores in scores
        ],
        0,
    )
    np.testing.assert_allclose(SpectraInferer(1000)(images, network), torch.tensor(logits).softmax(1), atol=1e-4)
