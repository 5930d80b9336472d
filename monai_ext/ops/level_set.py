"""A localized Chan-Vese level set, guided by a network's probabilities.

scikit-image's ``chan_vese`` has neither local means nor a prior, and takes 3 to 50 times as long.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from monai_ext.ops.components import find_bounding_box

__all__ = ["active_contour"]

TIME_STEP = 0.5
STRIP_PIXELS = 2**16
MAX_FORCE = 4.0
MEAN_PRIOR_WEIGHT = 1e-2  # in pixels; regularizes each region's mean toward the window's, in case the region is empty


def active_contour(
    probability: torch.Tensor,
    image: torch.Tensor,
    iterations: int = 30,
    window: int = 15,
    smoothness: float = 1.0,
    band: int = 10,
    differentiable: bool = False,
) -> torch.Tensor:
    """Evolve the contour of ``probability > 0.5`` toward the image's edges. The result exceeds 0.5 inside it.

    The level set ``phi`` is initialized to the signed distance to the contour, positive inside, and follows

        d phi / dt = delta(phi) * (smoothness * curvature - w_in * (I - m_in)^2 / v + w_out * (I - m_out)^2 / v)

    with ``w_in = exp((2 - P) / (1 + P))`` and ``w_out = exp((1 + P) / (2 - P))``. ``m_in`` and ``m_out`` are the means
    inside and outside the contour within a window. Dividing by the window's variance ``v`` makes the result invariant
    to the intensity scale. Batch items are independent, and one without a contour is returned unchanged.

    Args:
        probability: (B, 1, H, W).
        image: (B, C, H, W).
        iterations: number of time steps.
        window: the odd side length of the window, in pixels.
        smoothness: the weight of the curvature term.
        band: the maximum displacement of the contour, in pixels.
        differentiable: compute gradients for both inputs. If False, CPU tensors use a faster narrow-band kernel.
    """
    if probability.ndim != 4 or probability.shape != (image.shape[0], 1, *image.shape[2:]):
        raise ValueError(
            f"expected a probability (B, 1, H, W) and an image (B, C, H, W), "
            f"got {tuple(probability.shape)} and {tuple(image.shape)}"
        )
    if window < 3 or window % 2 == 0 or iterations < 0 or band < 1:
        raise ValueError(f"expected odd window >= 3, iterations >= 0, band >= 1, got {window}, {iterations}, {band}")
    with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
        result = probability.clone()
        for item, inside in enumerate((probability[:, 0] > 0.5).cpu().numpy()):
            if inside.all() or not inside.any():
                continue
            rows, columns = find_bounding_box(inside, margin=band + window // 2 + 1)
            prior, values = probability[item, 0, rows, columns], image[item, :, rows, columns]
            phi = _compute_signed_distance(inside[rows, columns], band)
            evolve = _evolve_band if prior.is_cpu and not differentiable else _evolve_level_set
            result[item, 0, rows, columns] = evolve(phi, prior, values, iterations, window, smoothness, band)
        return result


def _compute_signed_distance(inside: np.ndarray, band: int) -> torch.Tensor:
    from monai_ext.ops.level_set_kernels import compute_signed_distance

    return torch.from_numpy(compute_signed_distance(inside, band + 2))


def _measure_channels(strips: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean of each channel of an image in `strips`, and the factor that gives it unit variance."""
    pixel_count = sum(strip[0].numel() for strip in strips)
    mean = torch.stack([_convert_to_finite(strip).sum((1, 2), keepdim=True) for strip in strips]).sum(0) / pixel_count
    squares = [(_convert_to_finite(strip) - mean).square().sum((1, 2), keepdim=True) for strip in strips]
    variance = torch.stack(squares).sum(0) / pixel_count
    return mean, variance.where(variance > 0, 1).rsqrt()


def _convert_to_finite(image: torch.Tensor) -> torch.Tensor:
    return image.double().nan_to_num(0, 0, 0)


def _compute_constant_maps(
    image: torch.Tensor, prior: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor, window: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return a map of ones followed by the standardized channels, their window sums, and the two residual weights."""
    values = (_convert_to_finite(image) - mean) * scale
    maps = torch.cat([torch.ones_like(values[:1]), values, values.square().sum(0, keepdim=True)])
    sums = _compute_window_sums(maps, window)
    means = sums[1:] / sums[0]
    local_variance = (means[-1] - means[:-1].square().sum(0) + 1e-3).to(prior.dtype)
    ratio = (2 - prior) / (1 + prior)
    return maps[:-1], sums[:-1], torch.stack([ratio, 1 / ratio]).exp() / local_variance


def _evolve_level_set(
    phi: torch.Tensor,
    prior: torch.Tensor,
    image: torch.Tensor,
    iterations: int,
    window: int,
    smoothness: float,
    band: int,
) -> torch.Tensor:
    """Return the refined probability, on any device and with gradients."""
    phi = phi.to(prior.device)
    in_band = phi.abs() <= band
    maps, totals, weights = _compute_constant_maps(image, prior, *_measure_channels([image]), window)
    prior_sums = MEAN_PRIOR_WEIGHT * totals[1:] / totals[0]
    for _ in range(iterations):
        inner = _compute_window_sums(maps * (phi / 2 + 0.5).clamp(0, 1), window)
        region_means = [(sums[1:] + prior_sums) / (sums[0] + MEAN_PRIOR_WEIGHT) for sums in (inner, totals - inner)]
        residuals = [(maps[1:] - mean).square().sum(0) for mean in region_means]
        force = (weights[1] * residuals[1] - weights[0] * residuals[0]).clamp(-MAX_FORCE, MAX_FORCE)
        phi = phi + in_band * TIME_STEP / (1 + phi.square() / 4) * (force + smoothness * _compute_curvature(phi))
    return torch.where(in_band, phi.sigmoid().to(prior.dtype), prior)


def _evolve_band(
    phi: torch.Tensor,
    prior: torch.Tensor,
    image: torch.Tensor,
    iterations: int,
    window: int,
    smoothness: float,
    band: int,
) -> torch.Tensor:
    """`_evolve_level_set` by a narrow-band kernel. Its inputs are computed in strips, which stay in the cache."""
    from monai_ext.ops.level_set_kernels import TILE, evolve_band

    (height, width), map_count, radius = phi.shape, len(image) + 1, window // 2
    padded_width, strip_height = width + -width % TILE, max(STRIP_PIXELS // width, 8 * radius)
    # NumPy requests huge pages. With the 4 KiB pages of torch and Numba, page faults take most of the time.
    buffer = np.zeros((2 * map_count + 4, height, padded_width), np.float32)
    levels, steps, *constants = np.split(buffer, np.cumsum([1, 1, map_count, map_count]))
    levels[0, :, :width] = phi.numpy()
    in_band = np.abs(phi.numpy()) <= band
    steps[0, :, :width][in_band] = TIME_STEP
    statistics = _measure_channels(image.split(strip_height, 1))
    for top in range(0, height, strip_height):
        rows = slice(max(top - radius, 0), top + strip_height + radius)
        maps = _compute_constant_maps(image[:, rows], prior[rows], *statistics, window)
        for target, strip in zip(constants, maps, strict=True):
            target[:, top : top + strip_height, :width] = strip[:, top - rows.start :][:, :strip_height].numpy()
    is_near_band = ndimage.maximum_filter1d(steps[0] > 0, window).reshape(height, -1, TILE).any(2)
    tiles = np.ascontiguousarray(np.argwhere(is_near_band) * (1, TILE))
    scratch = np.zeros((2 * map_count + 1, height + 2 * radius, padded_width + 2 * radius), np.float32)
    settings = width, iterations, window, float(smoothness), MAX_FORCE, MEAN_PRIOR_WEIGHT
    evolve_band(tiles, levels[0], steps[0], *constants, scratch, *settings)
    refined = torch.from_numpy(levels[0, :, :width]).sigmoid_().to(prior.dtype)
    return torch.where(torch.from_numpy(in_band), refined, prior)


def _compute_window_sums(maps: torch.Tensor, window: int) -> torch.Tensor:
    integral = functional.pad(maps, (window // 2 + 1, window // 2) * 2).cumsum(2)
    integral = (integral[:, :, window:] - integral[:, :, :-window]).cumsum(1)
    return integral[:, window:] - integral[:, :-window]


def _compute_curvature(phi: torch.Tensor) -> torch.Tensor:
    """Compute the divergence of the unit normal, as the net flux through the four edges of each pixel."""
    padded = functional.pad(phi[None], (1, 1, 1, 1), mode="replicate")[0]
    up, down, left, right = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    differences = [neighbor - phi for neighbor in (up, down, left, right)]
    tangential = [(differences[3] - differences[2]) / 2] * 2 + [(differences[1] - differences[0]) / 2] * 2
    fluxes = [
        difference * (difference.square() + tangent.square() + 1).rsqrt()
        for difference, tangent in zip(differences, tangential, strict=True)
    ]
    return torch.stack(fluxes).sum(0)
