import torch

from monai_ext.inferers import SpectraInferer
from tests.networks.spectra.cases import BINS, NETWORKS, generate_spectra


def test_threaded_inference_matches_single_batch():
    network, images, threads = NETWORKS["isotopenet"]().eval(), generate_spectra(23)[0], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        probabilities = SpectraInferer(3 * BINS)(images[None], network)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(probabilities[0], network(images).softmax(1))
