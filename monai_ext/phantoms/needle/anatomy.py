"""Structures that resemble or surround a needle, rendered into training crops with isotropic voxels and a mean of 1.

`NeedleSimulator` does not render them, so that the volumes of an evaluation stay the same between releases.
"""

import numpy as np

from monai_ext.ops.needle.shape import complete_frames, normalize_vectors, orthogonalize_vectors

CURVE_STEP_MM, CURVE_POINT_COUNT = 0.3, 81
FLUID_LEVEL = 0.01  # positive, so that the kernels treat the fluid as inside the field of view


def draw_vessel(volume: np.ndarray, spacing: float, center: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Render a tortuous tube of varying width through `center`, in mm, and return its direction there."""
    from monai_ext.ops.needle.kernels import draw_tube

    direction = normalize_vectors(rng.normal(size=3))
    frame = complete_frames(direction, orthogonalize_vectors(rng.normal(size=3), direction))
    middle = CURVE_POINT_COUNT // 2
    along = CURVE_STEP_MM * (np.arange(CURVE_POINT_COUNT) - middle)
    waves = np.sin(along / rng.uniform(1.0, 3.0, (4, 1)) + rng.uniform(0, 2 * np.pi, (4, 1)))
    # The radius of curvature is 3 to 9 mm, whereas that of a bent needle is at least 50 mm.
    yaw, pitch = along / rng.uniform(3, 9) + 0.3 * waves[0], rng.uniform(0.1, 0.6) * waves[1]
    tangents = np.column_stack([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)]) @ frame
    points = CURVE_STEP_MM * tangents.cumsum(0)
    radii = rng.uniform(0.45, 1.1) * (1 + 0.25 * waves[2])
    taper = np.exp(-((along / rng.uniform(4, 11)) ** 4))
    amplitudes = np.exp(rng.uniform(-0.4, 1.0)) * (1 + 0.3 * waves[3]) * taper
    draw_tube(volume, (center + points - points[middle]) / spacing, radii / spacing, amplitudes)
    return tangents[middle]


def draw_fold(volume: np.ndarray, spacing: float, center: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Render a narrow, strongly curved sheet such as a sulcus at `center`, in mm, and return its long axis."""
    from monai_ext.ops.needle.kernels import draw_sheet

    normal = normalize_vectors(rng.normal(size=3))
    frame = complete_frames(normal, orthogonalize_vectors(rng.normal(size=3), normal))
    # The half thickness, length and width in mm, and the longitudinal and transverse curvatures.
    geometry = rng.uniform([0.4, 5, 2, -0.05, -0.35], [1.0, 20, 6, 0.05, 0.35])
    parameters = np.array([*geometry, np.exp(rng.uniform(-0.4, 1.2)), 1, 0, rng.uniform(0.3, 1.2)])
    draw_sheet(volume, frame @ np.column_stack([spacing * np.eye(3), -center]), parameters)
    return frame[1]


def draw_cavity(volume: np.ndarray, spacing: float, center: np.ndarray, rng: np.random.Generator) -> None:
    """Attenuate an ellipsoid around `center`, in mm, to `FLUID_LEVEL`, as in a heart chamber, a vein or a cyst."""
    squared_radius = np.zeros((1, 1, 1), np.float32)
    axes: tuple[np.ndarray, ...] = np.indices(volume.shape, sparse=True)
    for indices, position, radius in zip(axes, center, rng.uniform(4, 18, 3), strict=True):
        squared_radius = squared_radius + (((spacing * indices - position) / radius) ** 2).astype(np.float32)
    # Subtraction leaves the brightest speckle near the wall, as the black level of a scanner does.
    attenuation = (1 - squared_radius).clip(0) * np.float32(rng.uniform(3, 10))
    np.copyto(volume, np.maximum(volume - attenuation, FLUID_LEVEL), where=volume > 0)
