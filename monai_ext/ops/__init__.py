"""Tensor maths, free of files and of MONAI."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.ops.crf.kernel import GaussianKernel
    from monai_ext.ops.crf.mean_field import dense_crf, dense_crf_trace
    from monai_ext.ops.crf.selection import mutual_information, select_features
    from monai_ext.ops.gaussians import GaussianMixture, fit_mixture, mixture_log_likelihood, monge_kantorovich
    from monai_ext.ops.level_set import active_contour
    from monai_ext.ops.needle.confidence import echo_prominence, judge_needle, orient_needle
    from monai_ext.ops.needle.fit import fit_needles
    from monai_ext.ops.needle.grids import orthogonal_planes, sample_grids
    from monai_ext.ops.needle.shape import Needle
    from monai_ext.ops.points.neighbors import nearest_neighbours, radius_neighbours
    from monai_ext.ops.points.normals import estimate_normals, local_covariance
    from monai_ext.ops.points.rigid import fit_rigid
    from monai_ext.ops.points.sampling import Cloud, fovea_log_weights, weighted_sample
    from monai_ext.ops.points.triangles import sample_triangles
    from monai_ext.ops.resampling import SlabResampler
    from monai_ext.ops.stain.cielab import lab_to_rgb, rgb_to_lab
    from monai_ext.ops.stain.hsd import hsd_to_rgb, rgb_to_hsd
    from monai_ext.ops.stain.tissue_mask import tissue_mask
    from monai_ext.ops.symmetry import radial_symmetry
    from monai_ext.ops.teeth.numbering import best_rising_assignment
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "Cloud",
    "GaussianKernel",
    "GaussianMixture",
    "Needle",
    "SlabResampler",
    "active_contour",
    "best_rising_assignment",
    "dense_crf",
    "dense_crf_trace",
    "echo_prominence",
    "estimate_normals",
    "fit_mixture",
    "fit_needles",
    "fit_rigid",
    "fovea_log_weights",
    "hsd_to_rgb",
    "judge_needle",
    "lab_to_rgb",
    "local_covariance",
    "mixture_log_likelihood",
    "monge_kantorovich",
    "mutual_information",
    "nearest_neighbours",
    "orient_needle",
    "orthogonal_planes",
    "radial_symmetry",
    "radius_neighbours",
    "rgb_to_hsd",
    "rgb_to_lab",
    "sample_grids",
    "sample_triangles",
    "select_features",
    "tissue_mask",
    "weighted_sample",
]
