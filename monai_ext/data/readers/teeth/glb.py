"""Read binary glTF files with trimesh's parser. Its scene loader would lose the vertex order and 16-bit colors."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.readers.teeth.parsing import check_counts, convert_colors

# glTF specifies meters, but many exporters copy a scan's millimeters. No jaw is 1 m wide, or 1 mm.
MAX_WIDTH_IN_METERS = 1.0


def read_glb(path: Path) -> Mesh:
    """Read the surfaces of a GLB file's scene as one mesh, with the nodes' transforms applied and meters as mm."""
    from trimesh.exchange.gltf import load_glb
    from trimesh.scene.transforms import SceneGraph

    with path.open("rb") as file:
        _check_header(file, path.stat().st_size)
        file.seek(0)
        scene = load_glb(file, skip_materials=True)
    graph, geometries = SceneGraph(scene["base_frame"]), scene["geometry"]
    for edge in scene["graph"]:
        graph.update(**edge)
    instances = [
        (geometry, graph[node][0])
        for name, geometry in geometries.items()
        for node in graph.geometry_nodes.get(name, ())
        if "entities" not in geometry  # lines
    ]
    instances = [instance for instance in instances if "faces" in instance[0]] or instances
    if not instances:
        raise ValueError("scene has no surface")
    check_counts(*(sum(len(geometry.get(key, ())) for geometry, _ in instances) for key in ("vertices", "faces")))
    mesh = _concatenate_meshes([_create_mesh(geometry, matrix) for geometry, matrix in instances])
    if np.ptp(mesh.vertices, axis=0).max() < MAX_WIDTH_IN_METERS:
        mesh.vertices *= 1000
    return mesh


def _check_header(file: Any, file_size: int) -> None:
    """Reject the files for which trimesh would return zeros or open another file."""
    magic, _, size, json_size, _ = struct.unpack("<4s4I", file.read(20).ljust(20))
    if magic != b"glTF":
        raise ValueError("missing GLB header")
    if size > file_size:
        raise ValueError(f"file is truncated: expected {size:,} bytes, got {file_size:,}")
    header = json.loads(file.read(min(json_size, file_size)))
    if any("uri" in buffer and not buffer["uri"].startswith("data:") for buffer in header.get("buffers", ())):
        raise ValueError("geometry is in an external file; export a self-contained GLB")
    is_compressed = any("compression" in name for name in header.get("extensionsRequired", ()))
    if is_compressed or any("bufferView" not in accessor for accessor in header.get("accessors", ())):
        raise ValueError("geometry is compressed or sparse; export it without Draco, meshopt and shape keys")


def _create_mesh(geometry: dict[str, Any], matrix: np.ndarray) -> Mesh:
    mesh = Mesh(geometry["vertices"].astype(np.float64) @ matrix[:3, :3].T + matrix[:3, 3])
    if "faces" in geometry:
        mesh.faces = geometry["faces"][:, :: -1 if np.linalg.det(matrix) < 0 else 1].astype(np.int64)
        if mesh.faces.max(initial=0) >= len(mesh.vertices):
            raise ValueError(f"a face has a vertex index out of range for {len(mesh.vertices):,} vertices")
    for name, values in geometry.get("vertex_attributes", {}).items():  # custom names start with an underscore
        mesh.vertex_arrays[name.lstrip("_")] = values.ravel() if values.size == len(values) else values
    if (colors := geometry.get("vertex_colors")) is not None:
        colors = colors[:, :3] / (np.iinfo(colors.dtype).max if colors.dtype.kind == "u" else 1)
        # glTF specifies linear colors, as Blender writes them. Other exporters copy the sRGB values.
        encoded = np.where(colors <= 0.0031308, 12.92 * colors, 1.055 * colors.clip(0, 1) ** (1 / 2.4) - 0.055)
        mesh.vertex_arrays |= {"rgb": convert_colors(colors), "srgb": convert_colors(encoded)}
    return mesh


def _concatenate_meshes(meshes: list[Mesh]) -> Mesh:
    """Concatenate `meshes`. Primitives that differ only in material share their vertices, which are stored once."""
    parts, faces, offset = [meshes[0]], [], 0
    for mesh in meshes:
        if not np.array_equal(mesh.vertices, parts[-1].vertices):
            offset += len(parts[-1].vertices)
            parts.append(mesh)
        faces.append(mesh.faces + offset)
    names = [name for name in parts[0].vertex_arrays if all(name in part.vertex_arrays for part in parts)]
    arrays = {name: np.concatenate([part.vertex_arrays[name] for part in parts]) for name in names}
    return Mesh(np.concatenate([part.vertices for part in parts]), np.concatenate(faces), arrays)
