"""Small spectrum networks and their input for tests."""

import torch

from monai_ext.networks import PCALDA, IsotopeNet, SpectrumLSTM
from monai_ext.networks.spectra.isotope import DILATIONNET1

BINS = 203
NETWORKS = {
    "default": lambda: IsotopeNet(BINS, 3, [], [], local=None, dropout=0, peak_width=3, l1=0.01),
    "isotopenet": lambda: IsotopeNet(BINS, 3),
    "dilated": lambda: IsotopeNet(BINS, 3, dilations=DILATIONNET1, local="shared"),
    "bilstm": lambda: SpectrumLSTM(BINS, 3),
    "lstm_variant": lambda: SpectrumLSTM(BINS, 3, None, 20, 3, merge="concat", batch_norm=True, dropout=0.1),
    "pca_lda": lambda: PCALDA(BINS, 3, peak_width=10),
}


def generate_spectra(count):
    labels = torch.arange(count) % 3
    return torch.rand(count, 1, BINS) + 3 * ((torch.arange(BINS) - 40 - 60 * labels[:, None, None]).abs() < 5), labels
