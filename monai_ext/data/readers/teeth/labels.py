"""Read the FDI numbers of a mesh from a sidecar file, a label array or its colors."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from monai_ext.data.readers.teeth.lookup import MAX_FILE_BYTES, MESH_EXTENSIONS, read_mesh
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.ops.points.triangles import vote_vertex_labels
from monai_ext.ops.teeth.arch import FDI, JAWS, UNIVERSAL_TO_FDI, is_upper
from monai_ext.ops.teeth.notation import parse_palmer
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath

__all__ = ["JawLabels", "read_jaw_labels"]

logger = logging.getLogger(__name__)

LABEL_EXTENSIONS = (".json", ".npy", ".txt")
MAX_OUTLIER_FRACTION = 0.1
MAX_UNKNOWN_FRACTION = 0.002  # smaller than any tooth, so that a wrong numbering is always rejected
MAX_STRAY_FRACTION = 0.01  # smaller than a fully erupted tooth
SPACING_NEIGHBOR_RANK, MAX_RELATIVE_DISTANCE = 4, 0.7  # about 0.42 for a resampled jaw, and over 1 for another jaw
MIN_TEXT_LABEL_COUNT = 100  # a shorter text file may list case numbers
UNIVERSAL_GINGIVA = 33  # as SlicerDentalModelSeg writes it
COLOR_WEIGHTS = (2**16, 2**8, 1)
_LABEL_ARRAY = re.compile(
    r"(?i)(?:scalar_)?(?:labels?|fdi|universal(?:_?id)?|tooth(?:[ _]?(?:id|number))?|class|material_?ids?)"
)
_IOSSEG_QUADRANTS = (
    "255,0,0 0,0,255 0,255,0 255,255,0 0,255,255 255,0,255 30,144,255 0,255,127",
    "127,255,0 255,246,143 60,179,113 255,106,106 131,111,255 255,211,155 255,99,71 155,48,255",
    "255,48,48 0,191,255 255,165,0 202,255,112 200,255,255 255,228,255 255,155,255 255,69,0",
    "139,0,0 144,238,144 0,139,139 0,0,139 139,0,139 255,105,180 230,230,250 255,228,181",
)
IOSSEG_PALETTE = {"255,255,255": 0} | {
    color: 10 * quadrant + tooth
    for quadrant, colors in enumerate(_IOSSEG_QUADRANTS, 1)
    for tooth, color in enumerate(colors.split(), 1)
}
Numbering = str | Mapping[str, int]


@dataclass
class JawLabels:
    """FDI numbers, with 0 for the gingiva and -1 for a missing or ignored label.

    Attributes:
        vertices: one label per vertex.
        jaw: ``upper`` or ``lower``.
        faces: one label per triangle, if the source has face labels.
        errors: the reasons for which labels that may cover a whole tooth were replaced with -1.
        numbering: ``fdi`` or ``universal``, if the source's numbers were read in that system.
        is_numbering_assumed: whether that system is only the default, which nothing has confirmed.
    """

    vertices: np.ndarray
    jaw: str
    faces: np.ndarray | None = None
    errors: list[str] = field(default_factory=list)
    numbering: str | None = None
    is_numbering_assumed: bool = False


def read_jaw_labels(
    path: StrPath,
    mesh: Mesh | None = None,
    numbering: Numbering = "auto",
    palette: Mapping[str, int] | None = None,
    array: str | None = None,
) -> JawLabels:
    """Read one label per vertex or face. A vertex takes the most frequent label of its faces, the lowest in a tie.

    Args:
        path: a 3DTeethSeg JSON, a ``.npy`` or ``.txt`` file of numbers, or a mesh file with a label array or colors.
        mesh: the mesh that the labels belong to; by default, the one in `path`.
        numbering: ``fdi``, ``universal``, ``palmer`` for labels such as ``UR6``, or a mapping from label to FDI number
            or Palmer name, such as ``{"1": 17, "2": "UR6"}``. ``auto`` is FDI, except for Universal numbers in an
            array with a name such as ``UniversalID``. `LoadJawLabelsd` also checks it against the crowns' widths.
        palette: a mapping from color to label, such as ``{"125,125,125": 0}``; by default, that of 3D-IOSSeg.
        array: the name of the label array, if it is not a common one such as ``Label``.
    """
    path = Path(path)
    if mesh is not None and path.suffix.lower() not in MESH_EXTENSIONS:
        return _read_label_file(path, mesh, numbering)
    labeled_mesh = read_mesh(path)
    labels = extract_mesh_labels(path, labeled_mesh, numbering, palette, array)
    if mesh is None:
        return labels
    points, first_indices = np.unique(labeled_mesh.vertices, axis=0, return_index=True)
    tree = KDTree(points)
    distances, index = tree.query(mesh.vertices)
    # On the same surface, the nearest labeled vertex is closer than that vertex's own neighbors.
    spacings = tree.query(points[index], [min(SPACING_NEIGHBOR_RANK + 1, len(points))])[0][:, 0]
    if np.median(distances - MAX_RELATIVE_DISTANCE * spacings) > 0:
        raise InputError(f"{path}: labeled mesh does not match the scan: median distance {np.median(distances):.3g}")
    return replace(labels, vertices=labels.vertices[first_indices[index]], faces=None)


def extract_mesh_labels(
    path: Path, mesh: Mesh, numbering: Numbering, palette: Mapping[str, int] | None, array: str | None
) -> JawLabels:
    """Return the labels stored in the arrays or colors of `mesh`; see `read_jaw_labels`."""
    array_groups = ((mesh.face_arrays, True), (mesh.vertex_arrays, False))
    for arrays, by_face in array_groups:
        for name, values in arrays.items():
            if values.ndim == 1 and (name == array if array else _LABEL_ARRAY.fullmatch(name)):
                return _read_label_array(path, mesh, name, values, numbering, by_face)
    for arrays, by_face in array_groups:
        if "rgb" in arrays and not array:
            values, is_unknown = _look_up_colors(path, arrays, palette or IOSSEG_PALETTE)
            labels = _build_jaw_labels(path, mesh, values, numbering if palette else "fdi", by_face, is_unknown)
            return labels if palette else replace(labels, numbering=None)
    names = ", ".join([*mesh.face_arrays, *mesh.vertex_arrays])
    hint = f", or set label_array to one of {names}" if names else ""
    missing = f"no label array named {array}" if array else "no labels"
    raise InputError(f"{path}: has {missing}; add a sidecar file {path.stem}.json{hint}")


def _read_label_array(
    path: Path, mesh: Mesh, name: str, values: np.ndarray, numbering: Numbering, by_face: bool
) -> JawLabels:
    """Convert the `values` of the array `name`, which determines the numbering if that is ``auto``."""
    if _get_numbering_name(numbering) != "auto" or not (match := re.search(r"fdi|universal", name.lower())):
        return _build_jaw_labels(path, mesh, values, numbering, by_face)
    try:
        return _build_jaw_labels(path, mesh, values, match[0], by_face)
    except InputError:
        with suppress(InputError):  # SlicerDentalModelSeg keeps the array's name when it converts to FDI
            return _build_jaw_labels(path, mesh, values, "fdi", by_face)
        raise


def _get_numbering_name(numbering: Numbering) -> str | None:
    return None if isinstance(numbering, Mapping) else str(numbering).lower()


def _build_jaw_labels(
    path: Path,
    mesh: Mesh,
    values: np.ndarray,
    numbering: Numbering,
    by_face: bool | None = None,
    is_unknown: np.ndarray | None = None,
) -> JawLabels:
    """Validate `values` and convert them to FDI numbers. If `by_face` is None, it is inferred from their count."""
    by_face = len(values) != len(mesh.vertices) if by_face is None else by_face
    if not len(values) or len(values) != len(mesh.faces if by_face else mesh.vertices):
        raise InputError(
            f"{path}: has {len(values):,} labels, but the scan has {len(mesh.vertices):,} vertices "
            f"and {len(mesh.faces):,} triangles"
        )
    is_assumed = _get_numbering_name(numbering) == "auto"
    numbering = "fdi" if is_assumed else numbering
    numbers = _convert_to_fdi(path, values, numbering)
    teeth = np.unique(numbers[numbers > 0])
    if not len(teeth):
        raise InputError(f"{path}: contains no tooth labels")
    upper = 2 * is_upper(numbers).sum() > (numbers > 0).sum()
    is_opposite_jaw = (numbers > 0) & (is_upper(numbers) != upper)
    if is_opposite_jaw.sum() > MAX_OUTLIER_FRACTION * (numbers > 0).sum():
        raise InputError(
            f"{path}: has labels of both jaws ({_format_values(teeth, 32)}); check numbering={numbering!r}"
        )
    if is_opposite_jaw.any():
        warn_once(f"{path}: ignoring {is_opposite_jaw.sum()} labels of the opposite jaw.")
    causes = {
        "have a number of the opposite jaw": is_opposite_jaw,
        "have a color that is not in the palette": is_unknown,
    }
    errors = []
    for cause, is_invalid in causes.items():
        if is_invalid is not None:
            numbers[is_invalid] = -1
            errors += [f"{is_invalid.sum():,} labels {cause}"] if is_invalid.mean() > MAX_STRAY_FRACTION else []
    vertex_labels = vote_vertex_labels(mesh.vertices, mesh.welded_faces, numbers) if by_face else numbers
    system = name if (name := _get_numbering_name(numbering)) in ("fdi", "universal") else None
    return JawLabels(vertex_labels, JAWS[int(upper)], numbers if by_face else None, errors, system, is_assumed)


def _read_label_file(path: Path, mesh: Mesh, numbering: Numbering) -> JawLabels:
    values, jaw, errors = _read_numbers(path)
    if mesh.polygons is not None and len(mesh.vertices) != len(values) == mesh.polygons[-1] + 1:
        values = values[mesh.polygons]
    if len(values) == mesh.faces.size != len(mesh.vertices):  # per corner, as from an unwelded STL
        values, corners = np.full(len(mesh.vertices), -1.0), values
        values[mesh.faces.ravel()] = corners
    try:
        labels = _build_jaw_labels(path, mesh, values, numbering)
    except InputError:
        if jaw is None or numbering in ("auto", "fdi"):
            raise
        labels = _build_jaw_labels(path, mesh, values, "fdi")  # 3DTeethSeg JSON is always FDI
    if jaw not in (None, labels.jaw):
        raise InputError(f"{path}: 'jaw' is {jaw}, but the labels are of the {labels.jaw} jaw; check numbering")
    labels.errors += errors
    labels.is_numbering_assumed &= jaw is None
    return labels


def _read_numbers(path: Path) -> tuple[np.ndarray, str | None, list[str]]:
    """Return the labels in a sidecar file, its ``jaw``, and the `JawLabels.errors`."""
    jaw, instances, errors = None, None, []
    with reading(path, "tooth labels"):
        if path.stat().st_size > MAX_FILE_BYTES // 4:
            raise ValueError(f"file size exceeds the limit of {MAX_FILE_BYTES // 4:,} bytes")
        if path.suffix.lower() == ".npy":
            values = np.load(path, mmap_mode="r", allow_pickle=False)
        elif path.suffix.lower() == ".json":
            values = json.loads(path.read_bytes())
            if isinstance(values, dict):
                if "labels" not in values:
                    raise ValueError("missing key 'labels'")
                if values.get("format_version", 1) > 1:
                    raise ValueError(f"format_version {values['format_version']} is newer than the supported version 1")
                values, jaw, instances = values["labels"], str(values.get("jaw")).lower(), values.get("instances")
        else:
            values = re.findall(r"[^\s,;]+", path.read_text(encoding="utf-8-sig"))
        numbers = _parse_labels(np.asarray(values)).squeeze()
        if numbers.ndim != 1:
            raise ValueError(f"expected one number per vertex or face, got shape {numbers.shape}")
        has_instances = isinstance(instances, list) and len(instances) == len(numbers)
        if has_instances and len(duplicates := _find_duplicate_numbers(numbers, np.array(instances, np.float64))):
            errors.append(f"labels {_format_values(duplicates)} are assigned to multiple instances")
            numbers = np.where(np.isin(numbers, duplicates), -1, numbers)
            warn_once(f"{path}: {errors[0]}; ignoring them.")
    return numbers, jaw if jaw in JAWS else None, errors


def contains_labels(path: Path) -> bool:
    """Return whether the JSON, NumPy or text file at `path` holds a list of labels, rather than other data."""
    try:
        return len(_read_numbers(path)[0]) >= (MIN_TEXT_LABEL_COUNT if path.suffix.lower() == ".txt" else 1)
    except InputError:
        return False


def _parse_labels(values: np.ndarray) -> np.ndarray:
    """Convert `values` to floats, and Palmer names among them to FDI numbers."""
    if values.dtype.kind != "U":
        return values.astype(np.float64)
    names, index = np.unique(values, return_inverse=True)
    return np.array([parse_palmer(name) or float(name) for name in names.tolist()], np.float64)[index]


def _find_duplicate_numbers(numbers: np.ndarray, instances: np.ndarray) -> np.ndarray:
    """Return the `numbers` that several `instances` have."""
    pairs, sizes = np.unique((numbers + 1j * instances)[(numbers > 0) & (instances > 0)], return_counts=True)
    fdi_numbers, counts = np.unique(pairs.real[sizes > MAX_UNKNOWN_FRACTION * len(numbers)], return_counts=True)
    return fdi_numbers[counts > 1]


def _convert_to_fdi(path: Path, values: np.ndarray, numbering: Numbering) -> np.ndarray:
    if isinstance(numbering, Mapping):
        with reading("numbering", "labels and their FDI numbers"):
            table = {0.0: 0} | {
                float(label): parse_palmer(str(tooth)) or int(tooth) for label, tooth in numbering.items()
            }
        if invalid := set(table.values()) - set(FDI.ravel().tolist()):
            raise InputError(f"numbering: {_format_values(sorted(invalid))} are not FDI numbers of permanent teeth")
    elif str(numbering).lower() in ("fdi", "palmer"):  # Palmer names are converted when they are parsed
        table = {number: number for number in FDI.ravel().tolist()}
    elif str(numbering).lower() == "universal":
        table = dict(enumerate(UNIVERSAL_TO_FDI.tolist())) | {UNIVERSAL_GINGIVA: 0}
    else:
        raise InputError(f"numbering must be auto, fdi, universal, palmer or a mapping, got {numbering!r}")
    table.setdefault(-1, -1)  # unlabeled
    unique_values, index = np.unique(values, return_inverse=True)
    unknown = [value for value in unique_values.tolist() if value not in table]
    if (unknown_count := np.isin(values, unknown).sum()) > MAX_UNKNOWN_FRACTION * len(values):
        name = numbering if isinstance(numbering, str) else "given"
        raise InputError(
            f"{path}: labels {_format_values(unknown)} are not permanent teeth in the {name} numbering; "
            'set numbering to fdi, universal or a mapping to FDI numbers such as {"1": 17, "2": 16}'
        )
    if unknown_count:
        warn_once(f"{path}: ignoring {unknown_count} unknown labels ({_format_values(unknown)}).")
    return np.array([table.get(value, -1) for value in unique_values.tolist()])[index]


def _look_up_colors(
    path: Path, arrays: Mapping[str, np.ndarray], palette: Mapping[str, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the label of each color, and whether it is not in `palette`. A GLB file has two candidate encodings."""
    with reading("palette", 'colors and their labels, such as {"125,125,125": 0}'):
        table = {
            tuple(int(part) for part in color.split(",")): parse_palmer(str(label)) or int(label)
            for color, label in palette.items()
        }
        palette_codes = np.array(list(table)) @ COLOR_WEIGHTS
    candidates = (arrays[name].astype(np.int64) @ COLOR_WEIGHTS for name in ("rgb", "srgb") if name in arrays)
    codes, index = np.unique(
        max(candidates, key=lambda codes: np.isin(codes, palette_codes).sum()), return_inverse=True
    )
    rgb_values = [(code >> 16, code >> 8 & 255, code & 255) for code in codes.tolist()]
    is_unknown = np.array([color not in table for color in rgb_values])[index]
    if is_unknown.any():
        examples = _format_values([",".join(map(str, color)) for color in rgb_values if color not in table], 3, " / ")
        if is_unknown.mean() > MAX_OUTLIER_FRACTION:
            raise InputError(
                f"{path}: has no labels: {is_unknown.mean():.0%} of the colors are not in the palette ({examples}); "
                f'add a sidecar file {path.stem}.json, or set palette, such as {{"125,125,125": 0, "240,0,0": 11}}'
            )
        warn_once(f"{path}: ignoring {is_unknown.sum()} colors that are not in the palette ({examples}).")
    return np.array([table.get(color, 0) for color in rgb_values])[index], is_unknown


@cache
def warn_once(message: str) -> None:
    """Log `message` once per process, because training reads each label file several times."""
    logger.warning("%s", message)


def _format_values(values: list | np.ndarray, max_count: int = 6, separator: str = ", ") -> str:
    formatted = [value if isinstance(value, str) else f"{value:g}" for value in values[:max_count]]
    return separator.join(formatted + ["..."] * (len(values) > max_count))


def check_jaw(jaw: str | None) -> str | None:
    """Validate `jaw` and return it in lower case, or None if it is None."""
    if jaw is not None and str(jaw).lower() not in JAWS:
        raise InputError(f"jaw must be upper, lower or null, got {jaw!r}")
    return jaw and jaw.lower()
