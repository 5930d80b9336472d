import torch
import torch.nn.functional as F

from monai_ext.ops.stain.detail import restore_detail

PURPLE, PINK = torch.tensor([[0.5, 0.3, 0.6], [0.8, 0.5, 0.7]])[..., None, None]


def test_flattened_texture_is_restored_and_mean_color_is_kept():
    texture = 0.01 * torch.randn(1, 50, 61)
    result = restore_detail(PURPLE + texture, PINK.expand(3, 50, 61))
    assert F.cosine_similarity((result - PINK)[0].flatten(), texture.flatten(), dim=0) > 0.98
    assert (result - PINK).std() > 0.008
    torch.testing.assert_close(result.mean((1, 2)), PINK.flatten(), atol=1e-3, rtol=0)


def test_background_beside_tissue_is_unchanged():
    original, mapped = torch.full((2, 3, 32, 32), 0.95)
    original[..., :16], mapped[..., :16] = PURPLE, PINK
    assert restore_detail(original, mapped)[..., 16:].equal(original[..., 16:])
