"""Derive the ``network_data_format`` of a run's metadata from its plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from monai_ext.inferers import PaddingInferer

__all__ = ["describe_segmentation_format"]


def describe_segmentation_format(
    forward: PaddingInferer, patch_size: Sequence[int], plan: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return the metadata entries that describe a segmentation network's input and output.

    Args:
        forward: pads the network's input. A network that needs padding is declared and exported for a fixed size.
        patch_size: the training patch's length along each axis.
        plan: provides the channels, the modality and the classes; None keeps those of the bundle.
    """
    shape = ["*"] * len(patch_size) if forward.size_multiple == 1 else forward.compute_padded_size(patch_size)
    image: dict[str, Any] = {"spatial_shape": shape}
    prediction = dict(image)
    if plan is not None:
        image |= {
            "num_channels": plan["channels"] * plan.get("slices", 1),
            "modality": "CT" if plan["window"] else "MR",
        }
        names = {str(index): name for index, name in enumerate(plan["classes"])}
        prediction |= {"num_channels": len(names), "channel_def": names}
    return {"inputs": {"image": image}, "outputs": {"pred": prediction}}
