"""Training samples for the needle networks, extracted from a cubic crop around a patch center."""

import itertools
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

from monai_ext.data import InputError
from monai_ext.data.datasets.needle import NeedleAnnotation
from monai_ext.ops.needle.grids import VIEW_AXES, sample_grids, trace_field_of_view
from monai_ext.ops.needle.shape import Needle, build_needle_frames, measure_separation, normalize_vectors
from monai_ext.phantoms.needle.anatomy import FLUID_LEVEL, draw_cavity, draw_fold, draw_vessel
from monai_ext.phantoms.needle.insert import NeedleSimulator
from monai_ext.transforms.needle.intensity import compress_echoes

__all__ = ["RandNeedlePlanes", "RandNeedleSlices"]

# The ranges are wider than in evaluation, so that the networks generalize to other scanners.
WIDE_RANGE_SIMULATOR = NeedleSimulator(
    gauges=(17, 17, 17, 17, 17, 22, 22, 22, 22, 22, 14, 19, 20), steepness=(0, 85), brightness=(0.9, 4.0), bent_prob=0.1
)
BLURRED_SIMULATOR = NeedleSimulator(
    gauges=(14, 16, 17, 18, 20, 22), steepness=(0, 85), brightness=(1.0, 8.0), blur=(0.0, 0.8)
)
# A catheter in fluid is thick, saturates the image, and is often visible only in part.
CATHETER_SIMULATOR = NeedleSimulator(
    gauges=(14, 14, 16, 17), steepness=(0, 85), brightness=(3.0, 10.0), blur=(0.2, 0.9)
)
NEEDLE_PROB, BLURRED_PROB, TIP_PROB, SECOND_NEEDLE_PROB = 0.9, 0.15, 0.5, 0.15
CAVITY_PROB, CATHETER_PROB, VESSEL_PROB, FOLD_PROB = 0.1, 0.6, 0.25, 0.25
MIN_SEPARATION_MM = 1.5
# The cumulative fractions of the background samples at the patch center and at bright voxels. The others are random.
BACKGROUND_FRACTIONS, HARVESTED_FRACTIONS = (0.25, 0.85), (0.6, 0.85)
AT_CENTER, AT_BRIGHT, AT_RANDOM, AT_NEEDLE = range(4)
EDGE_MM = 0.2  # width of the transition of a simulated needle's label from 1 to 0
BLOCK_SIZE = 4
AXIS_PERMUTATIONS = np.array(
    [np.eye(3)[list(order)] for order in itertools.permutations(range(3))]
)  # the first 2 fix axis 0


@dataclass
class _Crop:
    """A cube of the working grid around a patch center. Points are in the crop's voxel coordinates.

    `direction` is that of the first needle, and `distractor_direction` that of the most needle-like other structure.
    """

    volume: np.ndarray
    spacing: float
    corner: np.ndarray
    annotation: NeedleAnnotation | None
    direction: np.ndarray
    distractor_direction: np.ndarray
    needles: list[Needle] = field(default_factory=list)

    def compute_labels(self, centers: np.ndarray, frames: np.ndarray, size: int) -> np.ndarray:
        """Return the per-pixel needle fraction in `size` x `size` planes normal to the first axis of each frame."""
        label = np.zeros((len(centers), size, size), np.float32)
        if self.annotation:
            label = self.annotation.sample_mask(centers + self.corner, frames, (1, size, size))[:, 0]
        for needle in self.needles:
            # Most pixels are far from the needle: testing their block's center is enough to skip them.
            blocks, offsets = np.arange(size) // BLOCK_SIZE, np.arange(size) - (size - 1) / 2
            block_centers = offsets[::BLOCK_SIZE] + (BLOCK_SIZE - 1) / 2
            lattice = np.stack(np.meshgrid(block_centers, block_centers, indexing="ij"), -1)
            points = centers[:, None] + lattice.reshape(-1, 2) @ frames[:, 1:]
            near = needle.depth(points * self.spacing) > -EDGE_MM - 0.75 * (BLOCK_SIZE - 1) * self.spacing
            selected = np.flatnonzero(near[:, (blocks[:, None] * len(block_centers) + blocks).ravel()])
            square, row, column = np.unravel_index(selected, label.shape)
            points = (
                centers[square] + offsets[row, None] * frames[square, 1] + offsets[column, None] * frames[square, 2]
            )
            fraction = (0.5 + needle.depth(points * self.spacing) / EDGE_MM).clip(0, 1)
            label.flat[selected] = np.maximum(label.flat[selected], fraction)
        return label


class _RandNeedleSamples(Randomizable):
    def __init__(
        self,
        count: int,
        size: int,
        spacing: float,
        has_beam: bool,
        needle_fraction: float,
        margin: float,
        aligned_fraction: float,
        rotated_fraction: float,
        simulator: NeedleSimulator | None,
        anatomy: bool,
        crop_size: int,
    ) -> None:
        if count < 1 or not (
            0 <= needle_fraction <= 1 and 0 <= aligned_fraction <= aligned_fraction + rotated_fraction <= 1
        ):
            actual = f"{count}, {needle_fraction}, {aligned_fraction} and {rotated_fraction}"
            raise InputError(
                "count must be positive, and needle_share, aligned_share and rotated_share in [0, 1], "
                f"with aligned_share + rotated_share <= 1; got {actual}"
            )
        self.count, self.size, self.spacing, self.has_beam, self.crop_size = count, size, spacing, has_beam, crop_size
        self.needle_fraction, self.margin, self.simulator = needle_fraction, margin, simulator
        self.aligned_fraction, self.rotated_fraction = aligned_fraction, rotated_fraction
        self.anatomy = anatomy
        self.max_offset = crop_size // 4  # maximum distance of a sample's center from the patch center

    def __call__(self, item: Mapping[str, Any]) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(self.R.randint(2**62, dtype=np.int64))
        crop = self._create_crop(item, rng)
        centers, sample_types = self._sample_centers(crop, bool(item.get("harvested")), rng)
        ridge, distractor = _estimate_ridge_direction(crop.volume), crop.distractor_direction
        directions = np.stack([ridge, distractor, distractor, crop.direction])
        frames, on_grid = self._sample_frames(directions[sample_types], rng)
        centers[on_grid] = centers[on_grid].round()
        image, label = self._extract_samples(crop, centers, frames, rng)
        return {"image": _augment_intensity(image, rng), "label": label, "at_site": sample_types == AT_CENTER}

    @abstractmethod
    def _extract_samples(
        self, crop: _Crop, centers: np.ndarray, frames: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the images and labels of the samples with the given `centers` and `frames`."""

    def _create_crop(self, item: Mapping[str, Any], rng: np.random.Generator) -> _Crop:
        corner, source = item["voxel"] - self.crop_size // 2, item["volume"]
        low, high = np.maximum(corner, 0), np.minimum(corner + self.crop_size, source.shape)
        volume = torch.zeros((self.crop_size,) * 3)  # torch converts from float16 much faster than NumPy
        volume[*map(slice, low - corner, high - corner)] = torch.from_numpy(source[*map(slice, low, high)])
        crop = _Crop(volume.numpy(), self.spacing, corner, item["marked"], *normalize_vectors(rng.normal(size=(2, 3))))
        if item["on_needle"]:
            crop.direction = crop.annotation.get_direction(item["voxel"])  # type: ignore[union-attr]
        if item["simulate"]:
            self._simulate_echoes(crop, bool(item.get("harvested")), rng)
        return crop

    def _sample_position(self, max_offset: float, rng: np.random.Generator) -> np.ndarray:
        return (self.crop_size // 2 + rng.uniform(-max_offset, max_offset, 3)) * self.spacing

    def _simulate_echoes(self, crop: _Crop, is_harvested: bool, rng: np.random.Generator) -> None:
        """Render distractors and usually needles. A harvested false positive is its own distractor."""
        affine = np.diag([self.spacing] * 3 + [1.0])
        beam = np.eye(3)[0] if self.has_beam else normalize_vectors(rng.normal(size=3))
        simulator = BLURRED_SIMULATOR if rng.random() < BLURRED_PROB else WIDE_RANGE_SIMULATOR
        # A cavity would erase an annotated needle, but not its label.
        if has_cavity := self.anatomy and not (is_harvested or crop.annotation) and rng.random() < CAVITY_PROB:
            draw_cavity(crop.volume, self.spacing, self._sample_position(self.max_offset, rng), rng)
            simulator = CATHETER_SIMULATOR if rng.random() < CATHETER_PROB else simulator
        is_catheter, simulator = simulator is CATHETER_SIMULATOR, self.simulator or simulator
        for _ in range(0 if is_harvested else (0, 1, 1, 1, 2)[rng.integers(5)]):
            center, uniform_value = self._sample_position(self.max_offset, rng), rng.random()
            if self.anatomy and uniform_value < VESSEL_PROB + FOLD_PROB:
                draw = draw_vessel if uniform_value < VESSEL_PROB else draw_fold
                crop.distractor_direction = draw(crop.volume, self.spacing, center, rng)
            else:
                crop.distractor_direction = simulator.draw_distractor(crop.volume, affine, center, beam, 1, rng)
        for _ in range((rng.random() < NEEDLE_PROB) * (1 + (self.anatomy and rng.random() < SECOND_NEEDLE_PROB))):
            point = self._sample_position((1 if crop.needles else 0.7) * self.max_offset, rng)
            direction = (
                simulator.sample_next_direction(crop.direction, beam, rng)
                if crop.needles
                else simulator.direction(beam, rng)
            )
            (behind, visible_fraction), (ahead, _) = (
                trace_field_of_view(crop.volume, affine, point, sign * direction) for sign in (-1, 1)
            )
            ahead = min(ahead, rng.uniform(0, 3) if rng.random() < TIP_PROB else ahead)
            behind = min(behind, rng.uniform(4, 14) if is_catheter else behind)
            if behind > 0 and behind + ahead > 3 and visible_fraction > 0.8:
                needle = simulator.shape(point - behind * direction, point + ahead * direction, rng)
                if all(measure_separation(needle, other) > MIN_SEPARATION_MM for other in crop.needles):
                    crop.needles.append(needle)
                    crop.direction = crop.needles[0].direction
        for needle in crop.needles:
            simulator.draw_needle(crop.volume, affine, needle, beam, 1, rng)
        if has_cavity:
            crop.volume *= crop.volume > 5 * FLUID_LEVEL  # the noise floor of `NormalizeUltrasound`

    def _sample_centers(
        self, crop: _Crop, is_harvested: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return sample centers and their types: near the needle, then at the patch center, bright or random voxels."""
        center, inside = self.crop_size // 2, np.empty((0, 3))
        if crop.needles:
            needle = crop.needles[0]
            along = rng.uniform(0, needle.length, 4 * self.count + 32)
            along[::8] = needle.length - rng.uniform(0, 1, len(along[::8]))
            offsets = _sample_ball(len(along), rng, 0.5) * needle.diameter / 2
            inside = (needle.at(along) + offsets) / self.spacing
        elif crop.annotation:
            inside = crop.annotation.points - crop.corner
        inside = inside[np.abs(inside - center).max(1) <= self.max_offset]
        needle_count = rng.binomial(self.count, self.needle_fraction) if len(inside) else 0
        near = (
            inside[rng.integers(len(inside) or 1, size=needle_count)]
            + _sample_ball(needle_count, rng, 1) * self.margin / self.spacing
        )
        background_count = self.count - needle_count
        voxels = rng.integers(center - self.max_offset, center + self.max_offset + 1, (512 + 4 * self.count, 3))
        brightness = crop.volume[*voxels.T] * rng.uniform(0.6, 1, len(voxels))
        for needle in crop.needles[:1]:
            brightness *= needle.depth(voxels * self.spacing) < -0.5
        sample_types = np.searchsorted(
            HARVESTED_FRACTIONS if is_harvested else BACKGROUND_FRACTIONS, rng.random(background_count)
        )
        brightest = voxels[np.argsort(-brightness, stable=True)[:background_count]]
        others = np.stack([np.full((background_count, 3), center), brightest, voxels[:background_count]])
        others = others[sample_types, np.arange(background_count)] + rng.uniform(-0.7, 0.7, (background_count, 3))
        return np.concatenate([near, others]), np.concatenate([np.full(needle_count, AT_NEEDLE), sample_types])

    def _sample_frames(self, direction: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's axes (aligned with `direction`, random, or grid-aligned), and a grid-aligned mask."""
        uniform_values, noise = rng.random(self.count), rng.normal(size=(2, self.count, 3))
        along = np.where((uniform_values < self.aligned_fraction)[:, None], direction + 0.04 * noise[0], noise[0])
        frames = build_needle_frames(
            normalize_vectors(along), np.eye(3)[0] if self.has_beam else noise[1], self.has_beam
        )
        on_grid = uniform_values >= self.aligned_fraction + self.rotated_fraction
        frames[on_grid] = AXIS_PERMUTATIONS[rng.integers(2 if self.has_beam else 6, size=on_grid.sum())]
        return frames * np.sign(rng.normal(size=(self.count, 3, 1))), on_grid


class RandNeedlePlanes(_RandNeedleSamples):
    """Extract orthogonal planes (count, 3, size, size) and their center labels from a `NeedleSiteDataset` item.

    Unless the patch center is on an annotated needle, distractors and usually a needle are first simulated around it.

    Args:
        count: number of samples per patch center.
        size: side length of a sample, in pixels.
        spacing: voxel size of the working grid, in mm.
        has_beam: whether the grid's first axis is the beam axis. If so, samples are rotated about that axis only.
        needle_share: fraction of the samples that are centered on the needle. Most others are at bright voxels.
        margin: maximum distance of those samples from the needle, in mm, so that training covers its boundary.
        aligned_share: fraction of the samples with the needle in a plane, as in `NeedleInferer`'s refinement pass.
        rotated_share: fraction of the samples with a random rotation. The others are axis permutations and flips.
        simulator: defaults to needles from 14G to 22G with a wide range of brightness and blur.
        anatomy: also simulate vessels, folded sheets, second needles, and fluid-filled cavities with a catheter.
    """

    def __init__(
        self,
        count: int = 96,
        size: int = 21,
        spacing: float = 0.5,
        has_beam: bool = False,
        needle_share: float = 0.5,
        margin: float = 1.5,
        aligned_share: float = 0.5,
        rotated_share: float = 0.15,
        simulator: NeedleSimulator | None = None,
        anatomy: bool = False,
    ) -> None:
        sampling_options = needle_share, margin, aligned_share, rotated_share
        super().__init__(count, size, spacing, has_beam, *sampling_options, simulator, anatomy, crop_size=2 * size + 2)

    def _extract_samples(
        self, crop: _Crop, centers: np.ndarray, frames: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        steps = frames[:, np.array(VIEW_AXES)].reshape(-1, 3, 3)
        planes = sample_grids(crop.volume, centers.repeat(3, 0), steps, (1, self.size, self.size))
        return planes.reshape(-1, 3, self.size, self.size), crop.compute_labels(centers, frames, 1).ravel()


class RandNeedleSlices(_RandNeedleSamples):
    """Extract parallel slices (count, slices, size, size) and center-slice labels from a `NeedleSiteDataset` item.

    `gap` is the distance between the slices, in voxels. See `RandNeedlePlanes` for the other arguments. With
    `has_beam`, every slice contains the beam axis.
    """

    def __init__(
        self,
        count: int = 32,
        size: int = 32,
        slices: int = 9,
        gap: int = 1,
        spacing: float = 0.5,
        has_beam: bool = False,
        needle_share: float = 0.6,
        margin: float = 1.2,
        aligned_share: float = 0.5,
        rotated_share: float = 0.15,
        simulator: NeedleSimulator | None = None,
        anatomy: bool = False,
    ) -> None:
        sampling_options = needle_share, margin, aligned_share, rotated_share
        super().__init__(
            count, size, spacing, has_beam, *sampling_options, simulator, anatomy, crop_size=size * 11 // 8
        )
        self.slices, self.gap = slices, gap

    def _extract_samples(
        self, crop: _Crop, centers: np.ndarray, frames: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        views = np.array(VIEW_AXES)[rng.integers(int(self.has_beam), 3, self.count)]
        frames = np.take_along_axis(frames, views[..., None], 1)
        # Shifts are whole pixels, plus half a pixel for an even size, so that grid-aligned slices stay on the grid.
        shifts = rng.integers(-self.size // 6, self.size // 6 + 1, (self.count, 1, 2)) + (self.size - 1) / 2 % 1
        centers = centers + (shifts @ frames[:, 1:])[:, 0]
        slices = sample_grids(
            crop.volume, centers, frames * [[self.gap], [1], [1]], (self.slices, self.size, self.size)
        )
        return slices, crop.compute_labels(centers, frames, self.size) * (slices[:, self.slices // 2] > 0)


def _estimate_ridge_direction(volume: np.ndarray) -> np.ndarray:
    """Return the direction of the least intensity variation at the center of a cube, which is that of a ridge."""
    center = volume[(slice(len(volume) // 2 - 4, len(volume) // 2 + 5),) * 3]
    gradients = np.stack([np.diff(center, axis=axis)[:8, :8, :8].ravel() for axis in range(3)])
    return np.linalg.eigh(gradients @ gradients.T)[1][:, 0]


def _sample_ball(count: int, rng: np.random.Generator, power: float) -> np.ndarray:
    """Sample `count` vectors with uniform directions, whose lengths are uniform in [0, 1] raised to `power`."""
    return normalize_vectors(rng.normal(size=(count, 3))) * rng.random((count, 1)) ** power


def _augment_intensity(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random gain and gamma to each sample, occasionally with saturation, then `compress_echoes`."""
    gamma, gain = np.exp(rng.normal(0, [[0.15], [0.2]], (2, len(image)))).astype(np.float32)[..., None, None, None]
    if rng.random() < 0.15:
        np.minimum(image, max(1.6 * image.mean() + image.std(), rng.uniform(2, 4)), out=image)
    image += np.float32(1e-6)
    np.log(image, out=image)
    image *= gamma
    np.exp(image, out=image)
    image *= gain
    return compress_echoes(image)
