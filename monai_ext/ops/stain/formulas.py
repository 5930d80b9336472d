"""Per-pixel color formulas that run both on tensors and in Numba kernels.

A color is a tuple of three channels in [0, 1]. An affine map is a row-major 3 x 4 matrix of twelve values.
Constants are float32, because a float64 operand would halve the SIMD vector width.
"""

from typing import Any

import numpy as np

from monai_ext.ops.stain.elementwise import apply_inverse_gamma, clip_to_unit, compute_cube_root, exp, log, select

Color = tuple[Any, ...]
f32 = np.float32
# The optical density of an 8-bit level is -log((level + 1) / WHITE). Scanned background is near 240.
WHITE = 240

_TO_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_TO_XYZ /= _TO_XYZ.sum(axis=1, keepdims=True)  # sRGB to XYZ, relative to the D65 white
_RGB_TO_XYZ = tuple(np.c_[_TO_XYZ, np.zeros(3)].astype(f32).flat)
_XYZ_TO_RGB = tuple(np.c_[np.linalg.inv(_TO_XYZ), np.zeros(3)].astype(f32).flat)
# The sRGB transfer function is x^2.4. A polynomial fit of x^0.4 is much faster than a log and an exp.
_BASES = np.linspace(0.09, 1, 200)
_POWER_TWO_FIFTHS = tuple(np.polynomial.polynomial.polyfit(_BASES - 0.5, _BASES**0.4, 8, w=_BASES).astype(f32))
ROOTS_TO_LAB = np.array([[0, 116, 0, -16], [500, -500, 0, 0], [0, 200, -200, 0], [0, 0, 0, 1]], np.float64)
LAB_TO_ROOTS = np.linalg.inv(ROOTS_TO_LAB)


def has_stain_hue(red: Any, green: Any, blue: Any) -> Any:
    """Test whether optical densities, relative to a white level of 255, have an H&E hue.

    Both stains absorb green most. Background, dust and black ink have too little chroma, green and blue ink absorb
    red most, and red ink absorbs almost no red. Near-black pixels are excluded, because their hue is noise.
    """
    is_purple = (1.92 * green - red - blue > 0.06) & (green > 0.8 * red) & (green > 0.8 * blue)
    is_not_black = (red < 3) | (blue < 3)
    return is_purple & is_not_black & ((red > 0.2 * green) | (blue < 0.68 * green))


def is_stained(red: Any, green: Any, blue: Any) -> Any:
    """Test whether optical densities have an H&E hue and are high enough for stain estimation."""
    return (green > 0.17) & has_stain_hue(red, green, blue)


def compute_tissue_weight(color: Color) -> Any:
    """Return 1 where `color` is purple or dark, falling to 0 where it is background or green ink."""
    red, green, blue = color
    strength = (red + blue) * f32(0.5) - green + clip_to_unit(f32(0.78) - green) * f32(0.3)
    return clip_to_unit((strength - f32(0.025)) * f32(18))


def blend_background(original: Color, changed: Color) -> Color:
    """Blend from `changed` on tissue to `original` on the background."""
    red, green, blue = original
    weight = compute_tissue_weight(original)
    return (
        red + (clip_to_unit(changed[0]) - red) * weight,
        green + (clip_to_unit(changed[1]) - green) * weight,
        blue + (clip_to_unit(changed[2]) - blue) * weight,
    )


def apply_affine(x: Color, matrix: Any) -> Color:
    return (
        x[0] * matrix[0] + x[1] * matrix[1] + x[2] * matrix[2] + matrix[3],
        x[0] * matrix[4] + x[1] * matrix[5] + x[2] * matrix[6] + matrix[7],
        x[0] * matrix[8] + x[1] * matrix[9] + x[2] * matrix[10] + matrix[11],
    )


def convert_level_to_density(level: Any) -> Any:
    return -log(level * f32(255 / WHITE) + f32(1 / WHITE))


def convert_density_to_level(density: Any) -> Any:
    return exp(-density) * f32(WHITE / 255) - f32(1 / 255)


def map_density(color: Color, matrix: Any) -> Color:
    """Apply the affine `matrix` in optical density, preserving the background."""
    red, green, blue = apply_affine(
        (convert_level_to_density(color[0]), convert_level_to_density(color[1]), convert_level_to_density(color[2])),
        matrix,
    )
    return blend_background(
        color, (convert_density_to_level(red), convert_density_to_level(green), convert_density_to_level(blue))
    )


def linearize_srgb(level: Any) -> Any:
    base = (level + f32(0.055)) * f32(1 / 1.055)
    c, x = _POWER_TWO_FIFTHS, base - f32(0.5)
    series = c[0] + x * (c[1] + x * (c[2] + x * (c[3] + x * (c[4] + x * (c[5] + x * (c[6] + x * (c[7] + x * c[8])))))))
    return select(level > f32(0.04045), base * base * series, level * f32(1 / 12.92))


def encode_srgb(linear: Any) -> Any:
    curve = apply_inverse_gamma(linear)
    return select(linear > f32(0.0031308), curve * f32(1.055) - f32(0.055), linear * f32(12.92))


def compress_xyz(t: Any) -> Any:
    return select(t > f32((6 / 29) ** 3), compute_cube_root(t), t * f32(841 / 108) + f32(4 / 29))


def expand_xyz(t: Any) -> Any:
    return select(t > f32(6 / 29), t * t * t, (t - f32(4 / 29)) * f32(108 / 841))


def convert_rgb_to_lab_roots(color: Color, _: Any) -> Color:
    """Convert sRGB to the cube roots of X, Y and Z, in [0, 1]. CIELAB is an affine function of them."""
    x, y, z = apply_affine((linearize_srgb(color[0]), linearize_srgb(color[1]), linearize_srgb(color[2])), _RGB_TO_XYZ)
    return compress_xyz(x), compress_xyz(y), compress_xyz(z)


def convert_lab_roots_to_rgb(roots: Color, _: Any) -> Color:
    """Invert `convert_rgb_to_lab_roots`. Colors outside the sRGB gamut must be clipped afterwards."""
    red, green, blue = apply_affine((expand_xyz(roots[0]), expand_xyz(roots[1]), expand_xyz(roots[2])), _XYZ_TO_RGB)
    return encode_srgb(red), encode_srgb(green), encode_srgb(blue)


def map_lab_roots(color: Color, matrix: Any) -> Color:
    """Apply the affine `matrix` in the space of `convert_rgb_to_lab_roots`, preserving the background."""
    return blend_background(
        color, convert_lab_roots_to_rgb(apply_affine(convert_rgb_to_lab_roots(color, matrix), matrix), matrix)
    )


def shift_hsl(color: Color, shifts: Any) -> Color:
    """Add `shifts` to HSL lightness and saturation. Achromatic pixels remain achromatic."""
    red, green, blue = color
    high, low = select(red > green, red, green), select(red > green, green, red)
    high, low = select(blue > high, blue, high), select(blue < low, blue, low)
    lightness, chroma = (high + low) * f32(0.5), high - low
    saturation = chroma / (f32(1.000001) - abs(high + low - f32(1)))
    shifted = clip_to_unit(lightness + shifts[0])
    new_chroma = clip_to_unit(saturation + shifts[1]) * (f32(1) - abs(shifted + shifted - f32(1)))
    gain = new_chroma / select(chroma > f32(1e-5), chroma, chroma + f32(1))
    return (
        clip_to_unit(shifted + (red - lightness) * gain),
        clip_to_unit(shifted + (green - lightness) * gain),
        clip_to_unit(shifted + (blue - lightness) * gain),
    )
