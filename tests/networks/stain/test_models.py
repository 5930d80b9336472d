import numpy as np
import pytest
import torch
from monai.data import DataLoader
from monai.engines import SupervisedTrainer
from torch.distributions import Normal, kl_divergence

from monai_ext.engines import StainPrepareBatch
from monai_ext.losses import DCGMMLoss, StainGANLoss, StainVAELoss
from monai_ext.networks import DCGMM, StainGAN, StainVAE, TissueClassifier
from monai_ext.phantoms import histology_phantom


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_tiles(seeds):
    phantoms = [histology_phantom(44, seed, lab=seed % 2, glass_fraction=0) for seed in seeds]
    return torch.tensor(np.stack([p.image for p in phantoms])), torch.tensor(np.stack([p.nuclei for p in phantoms]))


def create_unordered_classifier(classes):
    """Create the architecture of the thesis with fewer channels. It has no shortcut, so its classes are learned."""
    return TissueClassifier(classes, ((8,), (8,), (8,)), ((8,), (8,)), shrink=1, ordered=False)


def train_network(network, loss, rgb, steps):
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(network(network.centred(rgb)), rgb).backward()
        optimizer.step()


def test_dcgmm_segments_nuclei_in_held_out_tiles():
    network = DCGMM(create_unordered_classifier(2), tissue_only=False)
    rgb, nuclei = create_tiles([4, 5])

    def compute_accuracy():
        accuracy = (network(network.centred(rgb)).argmax(1) == nuclei).float().mean()
        return max(accuracy, 1 - accuracy)

    assert compute_accuracy() < 0.85
    train_network(network, DCGMMLoss(network, entropy_weight=0), create_tiles(range(4))[0], 80)
    assert compute_accuracy() > 0.9


def test_training_lowers_dcgmm_loss_on_held_out_tiles():
    network, rgb = DCGMM(), create_tiles([4, 5])[0]
    likelihood = DCGMMLoss(network, entropy_weight=0)
    before = likelihood(network(network.centred(rgb)), rgb)
    train_network(network, DCGMMLoss(network), create_tiles(range(4))[0], 60)
    assert likelihood(network(network.centred(rgb)), rgb) < before - 0.1


@pytest.mark.parametrize("paper", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training_lowers_gan_reconstruction_and_information_terms(paper):
    network = StainGAN(create_unordered_classifier(3), tissue_only=False, conv_auxiliary=True) if paper else StainGAN()
    loss, rgb = StainGANLoss(network), create_tiles(range(4))[0]
    before = loss.terms(network(network.centred(rgb)), rgb)
    train_network(network, loss, rgb, 60)
    after = loss.terms(network(network.centred(rgb)), rgb)
    assert after["reconstruction"] < 0.5 * before["reconstruction"]
    assert after["information"] < (0.5 * before["information"] if paper else 0.02)


def test_discriminator_separates_generated_from_real_images():
    network, rgb = StainGAN(), create_tiles(range(4))[0]
    loss = StainGANLoss(network, 0, 0, 0)
    train_network(network, loss, rgb, 60)
    assert loss.terms(network(network.centred(rgb)), rgb)["discriminator"] < np.log(2)  # chance level is 2 log(2)


@pytest.mark.parametrize("term", ["discriminator", "adversarial"])
def test_loss_term_has_gradients_only_for_its_network(term):
    network, rgb = StainGAN(), create_tiles([0])[0]
    StainGANLoss(network).terms(network(network.centred(rgb)), rgb)[term].backward()
    modules_with_gradients = {
        name.split(".")[0] for name, value in network.named_parameters() if value.grad is not None
    }
    assert modules_with_gradients == ({"discriminator"} if term == "discriminator" else {"classifier", "dyes"})


def test_sampled_color_systems_are_ordered_convex_weights():
    systems = StainGAN().draw_colour_systems(500)
    torch.testing.assert_close(systems.sum(2), torch.ones(500, 3))
    assert (systems.argmax(2) == torch.arange(3)).float().mean() > 0.98
    assert systems.std(0).min() > 0.03


def test_least_squares_recovers_generating_color_system():
    network = StainGAN()
    classes, expected = (3 * torch.randn(2, 3, 64, 64)).softmax(1), network.draw_colour_systems(2)
    actual = network.read_colour_system(network.paint(classes, expected), classes)
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_vae_loss_matches_evidence_lower_bound_of_torch_distributions():
    network, rgb = StainVAE(tissue_only=False), create_tiles([0])[0]
    classes = network(network.centred(rgb))
    mean, log_variance = network.encode_colors(rgb, classes)
    posterior, noise = Normal(mean, (log_variance / 2).exp()), Normal(0, 0.05)
    torch.manual_seed(1)
    residual = network.decode_image(posterior.rsample(), classes) - rgb / 255
    likelihood = (noise.log_prob(residual) - noise.log_prob(torch.zeros(1))).sum(1).mean()
    torch.manual_seed(1)
    expected = 0.5 * kl_divergence(posterior, Normal(0, 1)).sum() - likelihood
    torch.testing.assert_close(StainVAELoss(network, kl_weight=0.5)(classes, rgb), expected)


def test_training_lowers_vae_loss_on_held_out_tiles():
    network, rgb = StainVAE(create_unordered_classifier(3)), create_tiles([4, 5])[0]
    loss = StainVAELoss(network)
    before = loss(network(network.centred(rgb)), rgb)
    train_network(network, loss, create_tiles(range(4))[0], 30)
    assert loss(network(network.centred(rgb)), rgb) < 0.5 * before


@pytest.mark.parametrize("model, loss", [(DCGMM, DCGMMLoss), (StainGAN, StainGANLoss), (StainVAE, StainVAELoss)])
@pytest.mark.parametrize("tissue_only", [False, True])
def test_white_and_black_patches_keep_weights_finite(model, loss, tissue_only):
    network, rgb = model(tissue_only=tissue_only), create_tiles(range(3))[0]
    rgb[0], rgb[1] = 255, 0
    for batch in (rgb, rgb[:2]):
        train_network(network, loss(network), batch, 1)
    assert all(value.isfinite().all() for value in network.state_dict().values())


@pytest.mark.parametrize("model", [DCGMM, StainGAN, StainVAE])
def test_torchscript_matches_eager_output(model):
    network, gray = model().eval(), torch.randn(1, 1, 21, 34)
    torch.testing.assert_close(torch.jit.script(network)(gray), network(gray))


@pytest.mark.parametrize("model, loss", [(DCGMM, DCGMMLoss), (StainGAN, StainGANLoss), (StainVAE, StainVAELoss)])
def test_supervised_trainer_updates_all_parameters(model, loss):
    network = model()
    initial = {name: value.detach().clone() for name, value in network.named_parameters()}
    loader = DataLoader([{"image": tile} for tile in create_tiles(range(4))[0]], batch_size=2)
    optimizer, prepare_batch = torch.optim.Adam(network.parameters(), 5e-3), StainPrepareBatch(network)
    trainer = SupervisedTrainer("cpu", 2, loader, network, optimizer, loss(network), prepare_batch=prepare_batch)
    trainer.run()
    assert trainer.state.iteration == 4
    assert np.isfinite(trainer.state.output[0]["loss"])
    assert [name for name, value in network.named_parameters() if value.equal(initial[name])] == []
