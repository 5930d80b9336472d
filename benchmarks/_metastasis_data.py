"""PatchCamelyon as directories, and slides assembled from real tiles."""

import shutil
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

from benchmarks._harness import get_data_directory
from monai_ext.data import write_csv, write_pyramid

BUNDLE = "lymph_node_metastasis_wsi"
TILE_MPP = 0.972
BACKGROUND = 240
NEGATIVE_NODES = ("centre_0_patient_006_node_1", "centre_2_patient_056_node_1")  # by Camelyon17's stage_labels.csv


def unpack_pcam(directory: Path, split: str, source: str = "pathology/pcam") -> Path:
    shutil.unpack_archive(get_data_directory() / source / f"{split}.tar", directory, filter="data")
    return directory / split


def read_tumor_tiles() -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the 32 Camelyon tiles as (512, 512, 3) RGB, each with its mask."""
    directory = get_data_directory() / "pathology" / "camelyon-masks-bgr"
    return [
        (
            np.asarray(Image.open(path))[..., ::-1],
            np.asarray(Image.open(directory / "masks" / path.name).convert("L")) >= 128,
        )
        for path in sorted((directory / "images").iterdir())
    ]


def create_mosaic(tiles: list[np.ndarray], columns: int) -> np.ndarray:
    return np.vstack([np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)])


def write_slide(path: Path, pixels: np.ndarray) -> Path:
    def read_region(corner: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        return pixels[:, corner[0] :, corner[1] :][:, : size[0], : size[1]]

    write_pyramid(path, pixels.shape[1:], read_region, (TILE_MPP, TILE_MPP))
    return path


def write_scored_slides(directory: Path) -> Path:
    """Write slides of one field on background, three per patient, and return the path of their data list.

    Every other tumor tile is marked ``val``. The rest are ``test``, with two regions of negative nodes and twelve
    mosaics of PatchCamelyon's normal validation patches.
    """
    normal = [np.asarray(Image.open(path)) for path in sorted((unpack_pcam(directory, "valid") / "0").iterdir())]
    negatives = read_negative_nodes()
    negatives += [create_mosaic(normal[start : start + 25], 5) for start in range(0, len(normal), 25)]
    tiles, rows = read_tumor_tiles(), []
    for split, fields in {"val": tiles[::2], "test": tiles[1::2] + [(field, None) for field in negatives]}.items():
        for index, (field, mask) in enumerate(fields):
            name = f"{split}_{index // 3}_node_{index % 3}"
            pixels = np.pad(np.moveaxis(field, -1, 0), [(0, 0), (128, 128), (128, 128)], constant_values=BACKGROUND)

            write_slide(directory / f"{name}.tif", pixels)
            if mask is not None:
                Image.fromarray(np.pad(mask, 128)).save(directory / f"{name}_mask.png")
            rows.append(
                {"image": f"{name}.tif", "label": "normal" if mask is None else f"{name}_mask.png", "split": split}
            )
    write_csv(directory / "slides.csv", rows)
    return directory / "slides.csv"


def write_round_node(path: Path, diameter: int = 2900) -> Path:
    """Write a disk of the tumor tiles on background. Its edge intersects blocks, as a real node's does."""
    side, pattern = diameter + 700, create_mosaic([tile for tile, _ in read_tumor_tiles()[16:]], 4)
    y, x = np.ogrid[:side, :side]
    inside = np.hypot(y - side / 2, x - side / 2) < diameter / 2
    pixels = np.where(inside, np.moveaxis(pattern[y % len(pattern), x % len(pattern)], -1, 0), np.uint8(BACKGROUND))
    return write_slide(path, pixels)


def write_large_slide(path: Path, shape: tuple[int, int], tissue: tuple[int, int], mpp: float = TILE_MPP / 4) -> Path:
    """Write a JPEG pyramid of background, with tumor tiles repeated over `tissue` (height, width) pixels."""
    pattern = Image.fromarray(create_mosaic([tile for tile, _ in read_tumor_tiles()[:16]], 4))

    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for downsample in (1, 2, 4, 16, 32):
            period = 256 * round(pattern.width * TILE_MPP / mpp / 256) // downsample
            pixels = np.pad(pattern.resize((period, period)), [(0, 256), (0, 256), (0, 0)], "wrap")

            @cache  # most tiles repeat
            def encode_tile(top: int, left: int, height: int, width: int, pixels: np.ndarray = pixels) -> bytes:
                tile = np.full((256, 256, 3), BACKGROUND, np.uint8)
                tile[:height, :width] = pixels[top : top + height, left : left + width]
                return bytes(imagecodecs.jpeg8_encode(tile, level=85, subsampling="420"))

            size, filled = ([side // downsample for side in sides] for sides in (shape, tissue))
            file.write(
                (
                    encode_tile(y % period, x % period, min(filled[0] - y, 256), min(filled[1] - x, 256))
                    if y < filled[0] and x < filled[1]
                    else encode_tile(0, 0, 0, 0)
                    for y, x in product(*(range(0, side, 256) for side in size))
                ),
                shape=(*size, 3),
                dtype=np.uint8,
                tile=(256, 256),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                subfiletype=int(downsample > 1),
                resolution=(1e4 / mpp / downsample,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    return path


def read_negative_nodes() -> list[np.ndarray]:
    """Return two (512, 512, 3) regions of negative Camelyon17 nodes."""
    directory = get_data_directory() / "pathology" / "camelyon-centres"
    return [np.asarray(Image.open(directory / f"{name}.jpeg").reduce(4)) for name in NEGATIVE_NODES]


def paste_tumor_discs(diameter_um: float, tiles: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
    """Yield a (3, 512, 512) negative node with a disc of tumor, for each of `tiles` whose mask contains such a disc."""
    nodes, radius = read_negative_nodes(), diameter_um / TILE_MPP / 2
    y, x = np.ogrid[:512, :512]
    for index, (tile, mask) in enumerate(tiles):
        depths = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
        if depths.max() >= radius:
            center = np.random.default_rng(index).integers(236, 276, 2)
            source = np.roll(tile, center - np.unravel_index(depths.argmax(), depths.shape), (0, 1))
            is_inside = np.hypot(y - center[0], x - center[1]) < radius
            yield np.moveaxis(np.where(is_inside[..., None], source, nodes[index // 2 % 2]), -1, 0)
