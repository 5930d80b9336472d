"""Render a slide's heatmap over its thumbnail, with crops of its largest lesions."""

import numpy as np
from PIL import Image, ImageDraw

from monai_ext.data import Slide, SlideHeatmap
from monai_ext.inferers import SlideFindings
from monai_ext.metrics import Lesion, slide_class

__all__ = ["render_slide_overview"]

CROP_COUNT, CROP_SIDE, CAPTION_HEIGHT = 5, 240, 24
WIDTH, MAX_THUMBNAIL_HEIGHT = CROP_COUNT * CROP_SIDE, 700
CROP_FIELD_UM = (200, 600)
TUMOR_COLOR, CONTOUR_COLOR = (255, 215, 0), (0, 200, 255)
# Okabe and Ito's palette, which is distinguishable with a color vision deficiency.
CLASS_COLORS = [(86, 180, 233), (230, 159, 0), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0), (0, 0, 0)]
MAX_OPACITY = 0.45


def render_slide_overview(slide: Slide, findings: SlideFindings) -> Image.Image:
    """Return the thumbnail with the heatmap and the numbered lesions, above crops of the five largest lesions."""
    heatmap, lesions = findings.heatmap, sorted(enumerate(findings.lesions, 1), key=lambda item: -item[1].diameter_mm)
    zoom = min(WIDTH / slide.shape[1], MAX_THUMBNAIL_HEIGHT / slide.shape[0])
    size = max(round(slide.shape[1] * zoom), 1), max(round(slide.shape[0] * zoom), 1)
    thumbnail = _convert_to_image(slide.overview(2 * max(size))[0]).resize(size)
    if findings.rejection is None or heatmap.classes:
        rows, columns = np.minimum(slide.shape / heatmap.step, heatmap.tumor.shape)
        overlay = _colorize_heatmap(heatmap).resize(size, Image.Resampling.BILINEAR, (0, 0, columns, rows))
        thumbnail.paste(overlay, mask=overlay)
    crops_top = size[1] + 2 * CAPTION_HEIGHT
    page = Image.new("RGB", (WIDTH, crops_top + CROP_SIDE if lesions else crops_top - CAPTION_HEIGHT), "white")
    draw = ImageDraw.Draw(page)
    for position, (number, lesion) in enumerate(lesions[:CROP_COUNT]):
        page.paste(_render_crop(slide, heatmap, lesion), (position * CROP_SIDE, crops_top))
        caption = f"{number}: {slide_class(lesion.diameter_mm)}, {lesion.diameter_mm:.2f} mm, p = {lesion.score:.2f}"
        draw.text((position * CROP_SIDE, crops_top - 20), caption, "black", font_size=15)
        _draw_contour(thumbnail, heatmap, lesion, np.zeros(2), zoom)
        y, x = np.multiply(lesion.point, zoom)
        ImageDraw.Draw(thumbnail).text((x, y), str(number), "white", font_size=18, stroke_width=2, stroke_fill="black")
    page.paste(thumbnail, (0, CAPTION_HEIGHT))
    legend = [(findings.rejection or f"{findings.slide_class}; yellow shows the tumor probability", (0, 0, 0))]
    if heatmap.classes:
        legend = [(findings.slide_class or "", (0, 0, 0)), *zip(heatmap.classes, _list_colors(heatmap), strict=True)]
    left = 0.0
    for text, color in legend:
        draw.text((left, 2), text, color, font_size=15)
        left += draw.textlength(text + "   ", font_size=15)
    return page


def _list_colors(heatmap: SlideHeatmap) -> list[tuple[int, int, int]]:
    return [CLASS_COLORS[index % len(CLASS_COLORS)] for index in range(len(heatmap.classes or ()))]


def _colorize_heatmap(heatmap: SlideHeatmap) -> Image.Image:
    """Return an RGBA image with one pixel per cell, whose opacity is proportional to the probability."""
    rgba = np.empty((*heatmap.tumor.shape, 4), np.uint8)
    rgba[..., :3], rgba[..., 3] = TUMOR_COLOR, 255 * MAX_OPACITY * heatmap.tumor
    if heatmap.classes:
        probabilities = np.stack(list(heatmap.classes.values()))
        rgba[..., :3] = np.array(_list_colors(heatmap), np.uint8)[probabilities.argmax(0)]
        rgba[..., 3] = 255 * MAX_OPACITY * probabilities.max(0)
    return Image.fromarray(rgba)


def _render_crop(slide: Slide, heatmap: SlideHeatmap, lesion: Lesion) -> Image.Image:
    """Return the whole lesion with its contour, or the part around its peak if it exceeds `CROP_FIELD_UM`."""
    field_um = np.clip(1400 * lesion.diameter_mm, *CROP_FIELD_UM)
    center = np.array([(part.start + part.stop) / 2 for part in lesion.window]) * heatmap.step
    side = field_um / heatmap.base_mpp.mean()
    corner = (center if 1000 * lesion.diameter_mm < field_um else np.array(lesion.point)) - side / 2
    level = slide.level_for(side / CROP_SIDE)
    level_side = round(side / slide.levels[level].downsample)
    pixels = slide.read(tuple(corner.round().astype(int).tolist()), (level_side, level_side), level)
    crop = _convert_to_image(pixels).resize((CROP_SIDE - 4, CROP_SIDE - 4))
    _draw_contour(crop, heatmap, lesion, corner, crop.width / side)
    return crop


def _draw_contour(image: Image.Image, heatmap: SlideHeatmap, lesion: Lesion, corner: np.ndarray, zoom: float) -> None:
    """Draw the boundary of `lesion` on an `image` that starts at the level-0 (y, x) `corner`."""
    import shapely

    for ring in shapely.get_rings(shapely.get_parts(lesion.outline(heatmap))):
        points = (shapely.get_coordinates(ring) + (heatmap.origin - corner)[::-1]) * zoom
        ImageDraw.Draw(image).line(points.ravel().tolist(), CONTOUR_COLOR, 2)


def _convert_to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.moveaxis(pixels, 0, -1))
