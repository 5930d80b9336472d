"""Small synthetic lymph-node slides with known lesions and stages."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from monai_ext.data import write_csv, write_json, write_pyramid, write_text
from monai_ext.data.readers.slides.slide import downsample_rgb
from monai_ext.phantoms.histology import SYNTHETIC_LABS, histology_phantom
from monai_ext.utils.files import StrPath

__all__ = ["slide_phantom", "write_slide_phantoms"]

MPP = 0.97
Ellipse = tuple[float, ...]  # the center's y and x, and the half axes along y and x, in pixels
# A patient's two nodes, each with the length of its lesion in mm. The stages are pN1mi, pN1, pN0(i+) and pN0.
PATIENTS = ((0.4, 0.0), (2.2, 0.0), (0.13, 0.0), (0.0, 0.0))


def slide_phantom(shape: tuple[int, int], lesions: Sequence[Ellipse] = (), seed: int = 0) -> np.ndarray:
    """Return a (3, H, W) uint8 lymph node on background: small dense nuclei, and large ones inside `lesions`."""
    lab = seed % len(SYNTHETIC_LABS)
    normal = downsample_rgb(histology_phantom(256, 2 * seed, lab, glass_fraction=0).image, 2)
    tumor = histology_phantom(176, 2 * seed + 1, lab, glass_fraction=0).image
    normal, tumor = (
        np.pad(tile, [(0, 0), (0, shape[0]), (0, shape[1])], "symmetric")[:, : shape[0], : shape[1]]
        for tile in (normal, tumor)
    )
    y, x = np.ogrid[: shape[0], : shape[1]]
    for center_y, center_x, half_y, half_x in lesions:
        normal = np.where(((y - center_y) / half_y) ** 2 + ((x - center_x) / half_x) ** 2 < 1, tumor, normal)
    is_node = (y / shape[0] - 0.5) ** 6 + (x / shape[1] - 0.5) ** 6 < 0.46**6
    return np.where(is_node, normal, np.uint8(SYNTHETIC_LABS[lab].glass))


def write_slide_phantoms(folder: StrPath, patients: int = 12, seed: int = 0) -> Path:
    """Write two slides per patient, with ASAP XML or QuPath GeoJSON annotations, and return the data list's path.

    The last third of the patients are marked ``test``, and the one or two before them ``val``.
    """
    folder, rng, rows = Path(folder), np.random.default_rng(seed), []
    first_test = patients - patients // 3
    for patient in range(patients):
        split = "test" if patient >= first_test else "val" if patient >= first_test - 1 - (patients > 9) else "train"
        # The offset gives the first validation patient a micrometastasis.
        lesion_lengths = PATIENTS[
            (patient if split == "train" else patient - first_test + 1 + (patients > 9)) % len(PATIENTS)
        ]
        for node, length_mm in enumerate(lesion_lengths):
            name, half_length = f"patient_{patient:03d}_node_{node}", length_mm * 500 / MPP
            shape = (384, max(512, 64 * round((2.3 * half_length + 96) / 64)))
            center = np.divide(shape, 2) + rng.uniform(-20, 20, 2)
            lesions = [(*center, min(half_length * 0.8, 90), half_length)] if length_mm else []
            _write_slide(folder / f"{name}.tif", slide_phantom(shape, lesions, 1000 * seed + 2 * patient + node))
            label = name + (".geojson" if patient % 2 else ".xml") if lesions else "normal"
            if lesions:
                _write_annotations(folder / label, lesions)
            rows.append({"image": f"{name}.tif", "label": label, "patient": f"patient_{patient:03d}", "split": split})
    write_csv(folder / "cases.csv", rows)
    return folder / "cases.csv"


def _write_slide(path: Path, pixels: np.ndarray) -> None:
    def read_region(corner: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        return pixels[:, corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]

    write_pyramid(path, pixels.shape[1:], read_region, (MPP, MPP))


def _write_annotations(path: Path, lesions: Sequence[Ellipse]) -> None:
    angles = np.linspace(0, 2 * np.pi, 49)
    rings = [
        np.column_stack([x + half_x * np.cos(angles), y + half_y * np.sin(angles)]).round(2).tolist()
        for y, x, half_y, half_x in lesions
    ]
    if path.suffix == ".geojson":
        shapes = [{"type": "Polygon", "coordinates": [ring]} for ring in rings]
        properties = {"objectType": "annotation", "classification": {"name": "Tumor"}}
        write_json(path, [{"type": "Feature", "geometry": shape, "properties": properties} for shape in shapes])
        return
    root = ElementTree.Element("ASAP_Annotations")
    annotations = ElementTree.SubElement(root, "Annotations")
    for ring in rings:
        annotation = ElementTree.SubElement(annotations, "Annotation", Type="Polygon", PartOfGroup="Tumor")
        coordinates = ElementTree.SubElement(annotation, "Coordinates")
        for order, (x, y) in enumerate(ring[:-1]):
            ElementTree.SubElement(coordinates, "Coordinate", Order=str(order), X=str(x), Y=str(y))
    write_text(path, ElementTree.tostring(root, encoding="unicode"))
