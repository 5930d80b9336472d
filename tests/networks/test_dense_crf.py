import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from PIL import Image
from scipy.ndimage import gaussian_filter

from monai_ext.data import InputError
from monai_ext.networks import DenseCRF
from monai_ext.ops import GaussianKernel, dense_crf
from monai_ext.transforms import ApplyDenseCRF


def create_inputs(size):
    """Return a noisy foreground probability, an image of a bright box, and its label, each (1, 1, *size)."""
    generator = torch.Generator().manual_seed(0)
    label = torch.zeros(1, 1, *size)
    label[(0, 0, *(slice(side // 4, 3 * side // 4) for side in size))] = 1
    noise = torch.randn(2, *label.shape, generator=generator)
    return (2 * label - 1 + noise[0]).sigmoid(), 100 * label + 5 * noise[1], label


@pytest.mark.parametrize("size", [(24, 28), (14, 16, 12)])
def test_corrects_labels_for_any_intensity_range(size):
    probability, image, label = create_inputs(size)
    result = DenseCRF()(probability, image)
    assert (result.round() != label).sum() < 0.05 * (probability.round() != label).sum()
    torch.testing.assert_close(DenseCRF()(probability, image / 1000 - 1), result, atol=1e-3, rtol=0)


def test_matches_dense_crf_on_each_batch_item():
    probability, image, _ = create_inputs((12, 14))
    batch = torch.cat([torch.cat([1 - probability, probability], 1), torch.cat([probability, 1 - probability], 1)])
    images = torch.cat([image, image.flip(2) * 2])
    layer = DenseCRF(2, (1, 2), 4, 5, 20, standardize=False, iterations=3, solver="proximal")
    result = layer(MetaTensor(batch, meta={"note": "kept"}), images)
    assert result.meta["note"] == "kept"
    for maps, values, refined in zip(batch, images, result.as_tensor(), strict=True):
        kernels = [GaussianKernel(2, (1, 2)), GaussianKernel(4, 5, values, 20)]
        torch.testing.assert_close(refined, dense_crf(maps, kernels, 3, solver="proximal"))
    torch.testing.assert_close(layer(probability, image), result.as_tensor()[:1, 1:])


def test_constant_image_reduces_to_smoothing():
    probability, image, _ = create_inputs((12, 14))
    expected = DenseCRF(3, 3, appearance_weight=0)(probability, image)
    torch.testing.assert_close(DenseCRF(0)(probability, torch.full_like(image, 0.1)), expected, atol=0.01, rtol=0)


def test_learnable_weights_reduce_loss():
    probability, image, label = create_inputs((12, 12))
    layer = DenseCRF(0.1, 1, 0.1, 1.5, iterations=2, learnable=True)
    optimizer, losses = torch.optim.Adam(layer.parameters(), 0.5), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy(layer(probability, image), label)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.3 * losses[0]
    assert not DenseCRF().state_dict()


def test_refines_coarse_masks_of_real_images(real_data):
    directory, errors_before, errors_after = real_data / "segmentation" / "ecssd", 0, 0
    for path in sorted((directory / "images").iterdir())[:8]:
        image = np.array(Image.open(path).convert("RGB")).transpose(2, 0, 1)
        label = np.array(Image.open(directory / "ground_truth_mask" / f"{path.stem}.png").convert("L")) > 127
        coarse = 0.05 + 0.9 * gaussian_filter(np.roll(label, 4, axis=(0, 1)).astype(float), 8)
        errors_before += ((coarse > 0.5) != label).sum()
        errors_after += ((ApplyDenseCRF(3, 3, 4, 60, 0.15)(coarse[None], image)[0] > 0.5) != label).sum()
    assert errors_after < 0.6 * errors_before


def test_transform_raises_input_error_for_invalid_arguments():
    probability, image, _ = create_inputs((8, 10))
    with pytest.raises(InputError, match="softmax to logits"):
        ApplyDenseCRF()(probability[0].logit(), image[0])
    with pytest.raises(InputError, match="of one size"):
        ApplyDenseCRF()(probability[0], image[0].mT)
    with pytest.raises(InputError, match="must be finite"):
        ApplyDenseCRF()(probability[0], image[0] * torch.nan)
    with pytest.raises(InputError, match="sigma must be"):
        ApplyDenseCRF(appearance_sigma=0)
