import copy

import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer
from monai.networks.nets import DynUNet

from monai_ext.engines import ConvMuon, CudaGraphTrainer
from monai_ext.engines.cuda_graph import CudaGraphFunction
from monai_ext.losses import segmentation_loss
from monai_ext.networks import DilatedDenseVNet

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _use_full_precision():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def create_network():
    return DilatedDenseVNet(1, 2, strides=[2, 2], channels=[8, 8, 16], dilations=[]).cuda()


def train(trainer_class, network, configure=lambda trainer: None, loss=None, sides=(16,) * 8, **options):
    generator, losses = torch.Generator().manual_seed(0), []
    images = [torch.randn(2, 1, side, 16, 16, generator=generator) for side in sides]
    batches = [{"image": image, "label": (image > 0.5).float()} for image in images]
    optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9)
    loss = loss or segmentation_loss()
    trainer = trainer_class(
        "cuda", 2, batches, network, optimizer, loss, decollate=False, optim_set_to_none=True, **options
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(trainer.state.output["loss"].detach()))
    configure(trainer)
    trainer.run()
    return trainer, torch.stack(losses)


def clip_gradients(trainer):
    parameters = list(trainer.network.parameters())
    trainer.on(IterationEvents.BACKWARD_COMPLETED)(lambda: torch.nn.utils.clip_grad_norm_(parameters, 0.1))


def scale_loss(trainer):
    @trainer.on(IterationEvents.LOSS_COMPLETED)
    def scale():
        trainer.state.output["loss"] = trainer.state.output["loss"] / trainer.state.iteration


def freeze_encoder(trainer):
    trainer.on(Events.EPOCH_COMPLETED)(lambda: trainer.network.encoder.requires_grad_(False))


def reweight_loss(trainer):
    trainer.on(Events.EPOCH_STARTED)(lambda: setattr(trainer.loss_function.loss, "cross_entropy", trainer.state.epoch))


class AnnealedLoss(torch.nn.Module):
    call_count = 0

    def forward(self, logits, label):
        self.call_count += 1
        return (logits[0] - label).square().mean() / self.call_count


@pytest.mark.parametrize(
    ("options", "is_captured"),
    [
        ({}, True),
        ({"configure": clip_gradients}, True),
        ({"configure": freeze_encoder}, True),
        ({"configure": reweight_loss}, True),
        ({"sides": (16, 16, 16, 16, 16, 8, 16, 16, 16, 16, 16)}, True),
        ({"configure": scale_loss}, False),
        ({"loss": AnnealedLoss()}, False),
        ({"loss": segmentation_loss("weighted_ce")}, False),
        ({"accumulation_steps": 2}, False),
    ],
)
def test_trainer_matches_supervised_trainer(options, is_captured):
    network = create_network()
    reference = copy.deepcopy(network)
    trainer, losses = train(CudaGraphTrainer, network, **copy.deepcopy(options))
    _, expected_losses = train(SupervisedTrainer, reference, **copy.deepcopy(options))
    assert trainer.graph.is_captured == is_captured
    torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=1e-2, atol=1e-3)


def test_network_that_keeps_its_autograd_graph_is_captured():
    network = DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [8] * 4, deep_supervision=True).cuda()
    reference = copy.deepcopy(network)
    trainer, losses = train(CudaGraphTrainer, network)
    assert trainer.graph.is_captured
    torch.testing.assert_close(losses, train(SupervisedTrainer, reference)[1], rtol=1e-3, atol=1e-4)


def test_replays_draw_new_random_numbers():
    function, ones = CudaGraphFunction(torch.nn.functional.dropout), torch.ones(1000, device="cuda")
    masks = {tuple(function(ones).tolist()) for _ in range(8)}
    assert function.is_captured
    assert len(masks) == 8


def test_muon_graph_matches_eager_steps_across_a_resume():
    def optimize(is_capturable):
        torch.manual_seed(0)
        network = create_network()
        optimizer = ConvMuon(network.parameters())
        for step in range(16):
            if step == 8:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.cuda_graph = is_capturable
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
            for parameter in network.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        assert optimizer._graph.is_captured == is_capturable
        return network.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(optimize(True), optimize(False))
