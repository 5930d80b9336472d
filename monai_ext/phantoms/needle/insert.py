"""Rendering of needles and bright distractors into B-mode volumes."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes

from monai_ext.data import InputError
from monai_ext.ops.needle.grids import sample_grids, trace_field_of_view
from monai_ext.ops.needle.shape import (
    BeamAxis,
    Needle,
    complete_frames,
    get_beam_direction,
    measure_separation,
    normalize_vectors,
    orthogonalize_vectors,
)

__all__ = ["NeedleSimulator"]

GAUGE_MM = {14: 2.11, 16: 1.65, 17: 1.47, 18: 1.27, 19: 1.07, 20: 0.91, 21: 0.82, 22: 0.72, 23: 0.64, 25: 0.51}
MAX_ATTEMPTS = 300
TIP_CLEARANCE_MM = 4.0
VISIBILITY_STEP_MM = 0.25
MIN_SEPARATION_MM = 2.5  # between the surfaces of two needles
PARALLEL_PROB, PARALLEL_STD = 0.7, 0.05
Random = np.random.Generator | np.random.RandomState
Range = tuple[float, float]


@dataclass
class NeedleSimulator:
    """Render needles into float32 (X, Y, Z) volumes, in place. Voxels at 0 are outside the field of view.

    It models the image appearance, not wave propagation. A needle is a blurred cylinder whose echo decreases with its
    angle, varies along its length and has gaps. Some have a bright or rounded tip, two walls, a shadow or
    reverberations.

    Attributes:
        gauges: the needle gauges, from 14 to 25, which are sampled uniformly.
        length: range of the distance from the entry into the field of view to the tip, in mm.
        steepness: range of the angle between the needle and the probe's face, in degrees.
        brightness: range of the echo that a horizontal needle adds, as a multiple of the surrounding tissue intensity.
        blur: range of the half width of the point spread function, in mm.
        bent_prob: probability that a needle longer than 20 mm is parabolic.
        distractors: range of the number of distractors per volume: fascia, bone, streaks and specks.
    """

    gauges: tuple[int, ...] = (17, 22)
    length: Range = (5.0, 45.0)
    steepness: Range = (5.0, 80.0)
    brightness: Range = (1.1, 3.2)
    blur: Range = (0.15, 0.45)
    bent_prob: float = 0.0
    distractors: tuple[int, int] = (3, 7)

    def __post_init__(self) -> None:
        if not self.gauges or set(self.gauges) - GAUGE_MM.keys():
            raise InputError(f"gauges must be among {list(GAUGE_MM)}, got {self.gauges!r}")
        limits = {"length": (2, 300), "steepness": (0, 89), "brightness": (0.01, 100), "blur": (0, 5)}
        for name, (minimum, maximum) in (limits | {"distractors": (0, 100)}).items():
            value = getattr(self, name)
            if np.shape(value) != (2,) or not minimum <= value[0] <= value[1] <= maximum:
                raise InputError(f"{name} must be [minimum, maximum] within {minimum} to {maximum}, got {value!r}")

    def __call__(
        self, volume: np.ndarray, affine: np.ndarray, random: Random, beam_axis: BeamAxis = None, needle: bool = True
    ) -> Needle | None:
        """Render the distractors and, if `needle` is True, a needle, which is returned. `affine` maps voxels to mm.

        If `beam_axis` is None, the beam direction is random, so the needle's orientation is unconstrained.
        """
        return next(iter(self.insert_needles(volume, affine, random, beam_axis, int(needle))), None)

    def insert_needles(
        self, volume: np.ndarray, affine: np.ndarray, random: Random, beam_axis: BeamAxis = None, count: int = 1
    ) -> list[Needle]:
        """Render the distractors and `count` needles that are at least 2.5 mm apart, and return the needles.

        Most needles after the first are nearly parallel to it, as with a brachytherapy template.
        """
        beam = normalize_vectors(random.normal(size=3)) if beam_axis is None else get_beam_direction(affine, beam_axis)
        stride = max(1, round((volume.size / 50_000) ** (1 / 3)))
        sample = volume[::stride, ::stride, ::stride]
        if not (sample > 0).any():
            raise InputError("volume is blank: a needle requires voxels above 0")
        tissue, positions = float(sample[sample > 0].mean()), apply_affine(affine, stride * np.argwhere(sample > 0))
        needles: list[Needle] = []
        for _ in range(count):
            needles.append(self._sample_needle(volume, affine, positions, beam, random, needles))
        for _ in range(_sample_integer(random, *self.distractors)):
            center = positions[_sample_integer(random, 0, len(positions) - 1)]
            self.draw_distractor(volume, affine, center, beam, tissue, random)
        for needle in needles:
            self.draw_needle(volume, affine, needle, beam, tissue, random)
        return needles

    @property
    def diameters(self) -> list[float]:
        """The diameters of `gauges`, in mm."""
        return sorted({GAUGE_MM[gauge] for gauge in self.gauges})

    def direction(self, beam: np.ndarray, random: Random) -> np.ndarray:
        """Sample a unit insertion direction whose angle to the probe's face is within `steepness`."""
        steepness = np.radians(random.uniform(*self.steepness))
        return np.cos(steepness) * orthogonalize_vectors(random.normal(size=3), beam) + np.sin(steepness) * beam

    def sample_next_direction(self, first: np.ndarray, beam: np.ndarray, random: Random) -> np.ndarray:
        """Sample the direction of an additional needle, which is usually close to the `first` needle's direction."""
        if random.random() < PARALLEL_PROB:
            return normalize_vectors(first + random.normal(0, PARALLEL_STD, 3))
        return self.direction(beam, random)

    def shape(self, entry: np.ndarray, tip: np.ndarray, random: Random) -> Needle:
        """Sample a needle from `entry` to `tip`, with a random gauge, bent with probability `bent_prob`."""
        length = np.linalg.norm(tip - entry)
        diameter = GAUGE_MM[self.gauges[_sample_integer(random, 0, len(self.gauges) - 1)]]
        bow = random.uniform(0.01, 0.05) * length * (random.random() < self.bent_prob and length > 20)
        bow_direction = orthogonalize_vectors(random.normal(size=3), normalize_vectors(tip - entry))
        return Needle(entry, tip, diameter, bow * bow_direction)

    def draw_needle(
        self, volume: np.ndarray, affine: np.ndarray, needle: Needle, beam: np.ndarray, tissue: float, random: Random
    ) -> None:
        """Render `needle` into `volume`. `tissue` is the mean intensity of the field of view."""
        from monai_ext.ops.needle.kernels import draw_needle

        frame = complete_frames(needle.direction, orthogonalize_vectors(beam, needle.direction))
        sine, radius, sizes = float(frame[0] @ beam), needle.diameter / 2, voxel_sizes(affine)
        level = _measure_local_intensity(volume, affine, needle.at(np.linspace(0, needle.length, 4)), tissue)
        # Add the voxel's partial-volume blur, so that a thin needle is visible between voxel centers.
        voxel = 0.35 * np.linalg.norm(frame[1:] @ normalize_vectors(affine[:3, :3].T).T * sizes, axis=1)
        half_widths = np.sqrt(radius**2 + random.uniform(*self.blur, 2) ** 2 + voxel**2)
        edge_exponent = random.uniform(1, 2.2 if radius > 0.5 else 1.3)
        hollow = random.uniform(0.2, 0.5) * (radius > 0.5 and random.random() < 0.15)
        amplitude = level * np.exp(random.uniform(*np.log(self.brightness))) * (1 - 0.45 * sine**2)
        opacity, speckle = random.uniform(0, 1), random.uniform(0, 0.7)
        shadow = random.uniform(0.2, 0.85) * (random.random() < 0.5)
        reverberation = random.uniform(0.2, 0.6) * (1 - sine**2) * (random.random() < 0.5)
        pitch = 2 * half_widths[0] * random.uniform(1.1, 1.8)
        slant = sine / max(float(frame[1] @ beam), 0.01)
        is_rounded = random.random() < 0.25
        geometry = [needle.length, *frame[1:] @ needle.bow, *half_widths, edge_exponent, hollow, slant, is_rounded]
        parameters = np.array([*geometry, level, amplitude, opacity, speckle, shadow, reverberation, pitch])
        visibility = _sample_visibility(needle.length, random)
        draw_needle(volume, _compute_local_affine(affine, needle.entry, frame), visibility, parameters)

    def draw_distractor(
        self,
        volume: np.ndarray,
        affine: np.ndarray,
        centre: np.ndarray,
        beam: np.ndarray,
        tissue: float,
        random: Random,
    ) -> np.ndarray:
        """Render a fascia sheet, a bone with its shadow, a flat streak or a speck, and return its long axis."""
        from monai_ext.ops.needle.kernels import draw_sheet

        # The ranges of the half thickness, length and width in mm, of the transverse curvature, and of the shadow.
        fascia = (0.3, 0.7), (10, 35), (6, 25), (-0.02, 0.02), (0, 0)
        bone = (0.5, 1.1), (8, 30), (3, 7), (0.02, 0.1), (0.6, 0.95)
        streak = (0.3, 0.6), (4, 14), (2.2, 4), (-0.08, 0.08), (0, 0)
        speck = (0.4, 1.2), (0.8, 1.8), (0.8, 1.8), (0, 0), (0, 0.6)
        ranges = (fascia, fascia, bone, streak, speck)[_sample_integer(random, 0, 4)]
        thickness, length, width, curvature, shadow = random.uniform(*np.transpose(ranges))
        normal = normalize_vectors(beam + random.normal(size=3) * (0.2 if ranges is bone else 0.5))
        frame = complete_frames(normal, orthogonalize_vectors(random.normal(size=3), normal))
        level = _measure_local_intensity(volume, affine, centre[None], tissue)
        amplitude = level * np.exp(random.uniform(*np.log(self.brightness))) * (1.2 if ranges is bone else 0.9)
        sheet = [np.hypot(thickness, 0.35 * voxel_sizes(affine).max()), length, width, random.uniform(-0.015, 0.015)]
        parameters = np.array([*sheet, curvature, amplitude, level, shadow, random.uniform(0.3, 1.2)])
        draw_sheet(volume, _compute_local_affine(affine, centre, frame), parameters)
        return frame[1]

    def _sample_needle(
        self,
        volume: np.ndarray,
        affine: np.ndarray,
        positions: np.ndarray,
        beam: np.ndarray,
        rng: Random,
        previous: list[Needle],
    ) -> Needle:
        length = rng.uniform(*self.length)
        for attempt in range(MAX_ATTEMPTS):
            if attempt % 30 == 29:  # shorten a needle that does not fit in the field of view
                length = self.length[0] + 0.6 * (length - self.length[0])
            point = positions[_sample_integer(rng, 0, len(positions) - 1)]
            direction = (
                self.sample_next_direction(previous[0].direction, beam, rng) if previous else self.direction(beam, rng)
            )
            entry = point - trace_field_of_view(volume, affine, point, -direction)[0] * direction
            available_length, visible_fraction = trace_field_of_view(volume, affine, entry, direction)
            if available_length >= length + TIP_CLEARANCE_MM and visible_fraction > 0.95:
                needle = self.shape(entry, entry + length * direction, rng)
                if all(measure_separation(needle, other) >= MIN_SEPARATION_MM for other in previous):
                    return needle
        if previous:
            raise InputError(f"field of view is too small for {len(previous) + 1} needles; simulate fewer")
        raise InputError(f"field of view is too small for the minimum needle length of {self.length[0]:g} mm")


def _sample_integer(rng: Random, minimum: int, maximum: int) -> int:
    """Sample an integer in [minimum, maximum]. `Generator` and `RandomState` have no common method for this."""
    return minimum + int(rng.random() * (maximum - minimum + 1))


def _compute_local_affine(affine: np.ndarray, origin: np.ndarray, frame: np.ndarray) -> np.ndarray:
    return frame @ np.column_stack([affine[:3, :3], affine[:3, 3] - origin])


def _measure_local_intensity(volume: np.ndarray, affine: np.ndarray, points: np.ndarray, tissue_level: float) -> float:
    """Return the mean intensity around `points`, with a lower bound, because metal also reflects in a dark cyst."""
    inverse = np.linalg.inv(affine)
    steps = np.broadcast_to(1.5 * inverse[:3, :3].T, (len(points), 3, 3))
    values = sample_grids(volume, apply_affine(inverse, points), steps, (4, 4, 4))
    return max(float(values.sum() / max(np.count_nonzero(values), 1)), 0.6 * tissue_level)


def _sample_visibility(length: float, rng: Random) -> np.ndarray:
    """Sample the relative echo amplitude along a needle, which is about 1."""
    along = np.arange(0, length + VISIBILITY_STEP_MM, VISIBILITY_STEP_MM)
    knots = np.arange(0, length + 4, rng.uniform(0.7, 4))
    strength = np.exp(np.interp(along, knots, rng.normal(0, rng.uniform(0.03, 0.25), len(knots))))
    strength *= 1 - rng.uniform(0, 0.3) * along / length
    strength *= 1 + rng.uniform(0, 0.7) * (rng.random() < 0.4) * np.exp(-((length - along) ** 2))
    for _ in range(_sample_integer(rng, 0, int(length / 12))):
        gap_center, half_width = rng.uniform(3, length - 4), rng.uniform(0.5, 1.5)
        strength *= 1 - rng.uniform(0.6, 1) * np.exp(-(((along - gap_center) / half_width) ** 4))
    return strength
