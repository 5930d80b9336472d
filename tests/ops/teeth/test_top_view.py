import pytest
import torch

from monai_ext.ops.teeth.top_view import render_top_view


def test_view_contains_highest_points():
    plane = torch.nn.functional.pad(torch.cartesian_prod(*[torch.arange(-20, 20.1, 0.5)] * 2), (0, 1))
    image, visible_indices = render_top_view(torch.cat([plane, plane + torch.tensor([0, 0, 4])]))
    assert (visible_indices[visible_indices >= 0] >= len(plane)).all()
    assert float(image[0].sum()) * 1.5**2 == pytest.approx(40**2, rel=0.12)
