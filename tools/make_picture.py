"""Crop the README's overview image from the notebooks' stored outputs: ``python -m tools.make_picture``."""

import base64
import io
from pathlib import Path

import nbformat
from matplotlib.figure import Figure
from PIL import Image

ROOT = Path(__file__).parents[1]
# Each panel's notebook, image index, and crop box as fractions of the image size: left, top, right, bottom.
PANELS = {
    "Lesions": ("lesions_and_volumes", 0, (0.755, 0.0, 1.0, 1.0)),
    "Metastases": ("slides", 0, (0.45, 0.11, 0.89, 0.9)),
    "Mass spectra": ("mass_spectra", -1, (0.322, 0.115, 0.622, 0.96)),
    "Needles": ("needles", 0, (0.605, 0.265, 0.995, 0.76)),
    "Teeth": ("teeth", 1, (0.5, 0.075, 1.0, 1.0)),
}


def load_notebook_image(notebook: str, index: int) -> Image.Image:
    """Return the PNG image at `index` among the stored outputs of a tutorial."""
    cells = nbformat.read(ROOT / "tutorials" / f"{notebook}.ipynb", 4).cells
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", ())]
    encoded_images = [data["image/png"] for data in outputs if "image/png" in data]
    return Image.open(io.BytesIO(base64.b64decode(encoded_images[index])))


if __name__ == "__main__":
    crops = {}
    for title, (notebook, index, box) in PANELS.items():
        image = load_notebook_image(notebook, index)
        crops[title] = image.crop([fraction * side for fraction, side in zip(box, 2 * image.size, strict=True)])
    widths = [crop.width / crop.height for crop in crops.values()]
    figure = Figure(figsize=(10, 2), dpi=90, layout="constrained")
    for axes, (title, crop) in zip(figure.subplots(1, len(crops), width_ratios=widths), crops.items(), strict=True):
        axes.imshow(crop)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(ROOT / "docs" / "overview.png")
