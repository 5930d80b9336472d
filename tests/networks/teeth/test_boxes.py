import torch

from monai_ext.networks import ToothProposer
from monai_ext.networks.teeth.boxes import apply_residuals, compute_box_residuals
from monai_ext.ops import Cloud


def make_cloud(points):
    return Cloud.from_rows(torch.nn.functional.pad(points.float(), (0, 4), value=1))


def test_roi_alignment_samples_lattice_and_residuals_round_trip():
    nodes, box = (
        make_cloud(torch.cartesian_prod(*[torch.arange(-6, 6.1, 0.5)] * 3)),
        torch.tensor([[1.0, 0, 0, 6, 3, 9]]),
    )
    aligned = ToothProposer(4).align(nodes, nodes.pos, box, torch.zeros(1, dtype=torch.long))
    expected = torch.cartesian_prod(torch.tensor([-1.0, 1, 3]), torch.tensor([-1.0, 0, 1]), torch.tensor([-3.0, 0, 3]))
    torch.testing.assert_close(aligned[0], expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(apply_residuals(box, compute_box_residuals(box, box + 1)), box + 1)
