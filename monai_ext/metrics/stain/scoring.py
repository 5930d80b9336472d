"""The scores of a stain normalizer over many images and labs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.metrics.scoring import Scoring, Table, compute_defined_mean
from monai_ext.metrics.stain.constancy import nmi_spread, normalized_median_intensity, score_normalization
from monai_ext.metrics.stain.regions import NUCLEUS_RADII, REGIONS, find_stain_regions
from monai_ext.ops.stain.pixels import convert_to_uint8

__all__ = ["StainScoring"]

_REGION_DESCRIPTIONS = {
    "nuclei": "in nuclei found by radial symmetry and watershed",
    "haematoxylin": "in tissue above Otsu's threshold on haematoxylin",
    "eosin": "in the other tissue",
}
_STATISTICS = {"sd": "Standard deviation", "cv": "Coefficient of variation"}


class StainScoring(Scoring):
    """The variation of NMI before and after normalization, over all images and within each lab, and the SSIM.

    A case has the original as ``image`` and the normalized image as ``pred``: (3, H, W), uint8 or in [0, 1].

    Args:
        radii: nucleus radii, in pixels. The default is for 0.25 to 0.5 µm per pixel.
    """

    def __init__(self, radii: Sequence[float] = NUCLEUS_RADII) -> None:
        self.radii = radii
        self.descriptions = {"ssim": "Mean structural similarity to the original, in grayscale; 1 is unchanged"}
        self.descriptions |= {
            f"{region}_{statistic}{suffix}": f"{statistic_name} of NMI {region_text}, {stage} normalization"
            for region, region_text in _REGION_DESCRIPTIONS.items()
            for statistic, statistic_name in _STATISTICS.items()
            for suffix, stage in (("", "after"), ("_before", "before"))
        }

    def case(self, item: Mapping[str, Any]) -> dict[str, float]:
        original, normalized = (convert_to_uint8_array(item[key]) for key in ("image", "pred"))
        regions = find_stain_regions(original, self.radii)
        before = {f"nmi_{name}_before": normalized_median_intensity(original, mask) for name, mask in regions.items()}
        return score_normalization(original, normalized, regions) | before

    def summary(self, table: Table) -> dict[str, float]:
        variation = {
            f"{region}_{statistic}{suffix}": value
            for suffix in ("", "_before")
            for region in REGIONS
            for statistic, value in nmi_spread(table[f"nmi_{region}{suffix}"]).items()
            if statistic in _STATISTICS
        }
        return {"nuclei_sd": variation["nuclei_sd"], "ssim": compute_defined_mean(table["ssim"])} | variation

    def rank(self, summary: Mapping[str, float]) -> float:
        """Reward a low NMI variation and penalize contrast loss: an SSIM decrease of 0.1 equals an SD of 0.01."""
        return summary["ssim"] / 10 - summary["nuclei_sd"]

    def tables(self, table: Table) -> dict[str, list[dict[str, Any]]]:
        """Return the summary of each lab, if `table` has a ``lab`` column."""
        labs = [
            {"lab": lab, "images": int(rows.sum())} | self.summary({key: table[key][rows] for key in table})
            for lab, rows in group_rows_by_lab(table).items()
        ]
        return {"Labs": labs} if "lab" in table else {}


def group_rows_by_lab(table: Table) -> dict[str, np.ndarray]:
    """Return a row mask of `table` for each lab."""
    labs = table.get("lab", np.full(len(table["ssim"]), "all"))
    return {str(lab) or "unknown": labs == lab for lab in np.unique(labs)}


def convert_to_uint8_array(image: Any) -> np.ndarray:
    """Convert an array or tensor, uint8 or in [0, 1], to a uint8 array."""
    return convert_to_uint8(torch.as_tensor(image).as_subclass(torch.Tensor)).cpu().numpy()
