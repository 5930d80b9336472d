"""The per-pixel formulas of Khan's and Bejnordi's methods. See `formulas` for the conventions.

A curve is a piecewise linear function of N knots, stored as 2 N + 2 values: its intercept, its first slope, and the
position and the slope increment of each knot. Unlike a lookup table, this form allows SIMD vectorization.
"""

from typing import Any

from monai_ext.ops.stain.elementwise import clip_to_unit, exp, log
from monai_ext.ops.stain.formulas import (
    Color,
    apply_affine,
    blend_background,
    convert_density_to_level,
    convert_level_to_density,
    f32,
)

SQRT_3 = f32(3**0.5)
MIN_DENSITY = f32(0.01)  # lower bound of the divisor, so that the chroma of white is 0 instead of 0 / 0
BACKGROUND_DENSITY = f32(0.08)


def rectify(x: Any) -> Any:
    return (x + abs(x)) * f32(0.5)


def evaluate_curve(x: Any, curve: Any) -> Any:
    y = curve[0] + curve[1] * x
    for index in range(2, len(curve), 2):
        y = y + curve[index + 1] * rectify(x - curve[index])
    return y


def map_stain_curves(color: Color, parameters: Any) -> Color:
    """Unmix, map the two stains by curves, and mix again. `parameters`: two affine maps and two curves of 12 knots."""
    density = convert_level_to_density(color[0]), convert_level_to_density(color[1]), convert_level_to_density(color[2])
    hematoxylin, eosin, residual = apply_affine(density, parameters[:12])
    mapped = evaluate_curve(hematoxylin, parameters[24:50]), evaluate_curve(eosin, parameters[50:76]), residual
    red, green, blue = apply_affine(mapped, parameters[12:24])
    return blend_background(
        color, (convert_density_to_level(red), convert_density_to_level(green), convert_density_to_level(blue))
    )


def convert_density_to_hsd(red: Any, green: Any, blue: Any) -> Color:
    """Convert optical densities to (cx, cy, D): two density-invariant chroma channels and the mean density."""
    density = (red + green + blue) * f32(1 / 3)
    scale = f32(1) / (rectify(density - MIN_DENSITY) + MIN_DENSITY)
    return (red - density) * scale, (green - blue) * scale / SQRT_3, density


def convert_hsd_to_density(cx: Any, cy: Any, density: Any) -> Color:
    """Invert `convert_density_to_hsd`."""
    scale = rectify(density - MIN_DENSITY) + MIN_DENSITY
    red, difference = cx * scale, SQRT_3 * cy * scale
    return density + red, density + (difference - red) * f32(0.5), density - (difference + red) * f32(0.5)


def align_class(hsd: Color, parameters: Any) -> Color:
    """Map one class. `parameters`: two affine maps, and two curves of 5 knots that act between them on the chroma."""
    major, minor, density = apply_affine(hsd, parameters[:12])
    mapped = evaluate_curve(major, parameters[24:36]), evaluate_curve(minor, parameters[36:48]), density
    return apply_affine(mapped, parameters[12:24])


def map_stain_classes(color: Color, parameters: Any) -> Color:
    """Blend the HSD maps of hematoxylin, eosin and the background, which is the identity, by class probability.

    `parameters`: those of `align_class` for each stain, the four coefficients of the logit of hematoxylin, and the
    reciprocal of the density range in which the background's probability falls to 0.
    """
    scale, offset = f32(255 / 256), f32(1 / 256)
    hsd = convert_density_to_hsd(
        -log(color[0] * scale + offset), -log(color[1] * scale + offset), -log(color[2] * scale + offset)
    )
    cx, cy, density = hsd
    logit = cx * parameters[96] + cy * parameters[97] + density * parameters[98] + parameters[99]
    tissue = f32(1) - (f32(1) - clip_to_unit((density - BACKGROUND_DENSITY) * parameters[100])) ** 2
    first_weight = tissue / (f32(1) + exp(-logit))
    second_weight, background_weight = tissue - first_weight, f32(1) - tissue
    first, second = align_class(hsd, parameters[:48]), align_class(hsd, parameters[48:96])
    red, green, blue = convert_hsd_to_density(
        first[0] * first_weight + second[0] * second_weight + cx * background_weight,
        first[1] * first_weight + second[1] * second_weight + cy * background_weight,
        first[2] * first_weight + second[2] * second_weight + density * background_weight,
    )
    return blend_background(
        color, ((exp(-red) - offset) / scale, (exp(-green) - offset) / scale, (exp(-blue) - offset) / scale)
    )
