import pytest
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer
from monai.networks.nets import FullyConnectedNet

from monai_ext.inferers import SpectraInferer
from monai_ext.losses import PenalizedCrossEntropy
from monai_ext.networks import IsotopeNet, SpectrumLSTM
from tests.networks.spectra.cases import BINS, NETWORKS, generate_spectra


@pytest.mark.parametrize("name", ["dilated", "lstm_variant"])  # the bundle's tests train the presets
def test_network_variant_learns(name):
    network, (images, labels) = NETWORKS[name](), generate_spectra(48)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        PenalizedCrossEntropy(network)(network(images), labels).backward()
        optimizer.step()
    assert all(weight.grad is not None for weight in network.parameters())
    images, labels = generate_spectra(30)
    assert (network.eval()(images).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("name", [*NETWORKS, "monai"])
def test_network_and_loss_train_in_supervised_trainer(name):
    network = FullyConnectedNet(BINS, 3, [8]) if name == "monai" else NETWORKS[name]()
    images, labels = generate_spectra(12)
    items = [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]
    loader, loss = DataLoader(Dataset(items), batch_size=12), PenalizedCrossEntropy(network)
    initial_loss = loss(network(images), labels).item()
    trainer = SupervisedTrainer("cpu", 20, loader, network, torch.optim.Adam(network.parameters(), 0.003), loss)
    trainer.run()
    assert trainer.state.iteration == 20
    assert loss(network(images), labels).item() < 0.9 * initial_loss


@pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")  # torch.export on torch's own LSTM
@pytest.mark.parametrize("name", ["default", "isotopenet", "bilstm", "pca_lda"])
def test_scripted_and_exported_networks_match_eager(name):
    network, images = NETWORKS[name]().eval(), generate_spectra(5)[0]
    torch.nn.init.normal_(network.classifier.weight)
    exported = torch.export.export(network, (images[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    for other in (torch.jit.script(network), exported.module()):
        torch.testing.assert_close(other(images), network(images))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_gpu_agrees_with_cpu(name):
    network, images = NETWORKS[name]().eval(), generate_spectra(5)[0]
    torch.nn.init.normal_(network.classifier.weight, std=0.1)
    expected = SpectraInferer()(images, network)
    torch.testing.assert_close(SpectraInferer()(images.cuda(), network.cuda()).cpu(), expected, atol=1e-2, rtol=0)


def test_parameter_counts_match_thesis():
    def count_parameters(module):
        return sum(weight.numel() for weight in module.parameters())

    assert count_parameters(SpectrumLSTM(27_286)) == 3_050_502 + 1_600
    assert (count_parameters(IsotopeNet(27_286).local), count_parameters(IsotopeNet(27_286, local="shared").local)) == (
        10_920,
        6,
    )


@pytest.mark.parametrize("bins", [2, 3, 16])
def test_short_spectra_give_finite_logits(bins):
    for network in (IsotopeNet(bins, 5), IsotopeNet(bins, 5, [], [], local=None, peak_width=2), SpectrumLSTM(bins, 5)):
        assert network(torch.rand(4, 1, bins)).isfinite().sum() == 20
