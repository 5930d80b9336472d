"""Select the mesh reader by file extension, and validate its result."""

from pathlib import Path

import numpy as np

from monai_ext.data.readers.teeth.glb import read_glb
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.readers.teeth.obj import read_obj
from monai_ext.data.readers.teeth.off import read_off
from monai_ext.data.readers.teeth.parsing import check_counts
from monai_ext.data.readers.teeth.ply import read_ply
from monai_ext.data.readers.teeth.stl import read_stl
from monai_ext.data.readers.teeth.vtk import read_vtk
from monai_ext.data.readers.teeth.vtp import read_vtp
from monai_ext.data.readers.teeth.xyz import read_xyz
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath

__all__ = ["read_mesh"]

MAX_FILE_BYTES = 2**30
READERS = {
    ".stl": read_stl,
    ".ply": read_ply,
    ".obj": read_obj,
    ".off": read_off,
    ".glb": read_glb,
    ".vtk": read_vtk,
    ".vtp": read_vtp,
    ".xyz": read_xyz,
}
MESH_EXTENSIONS = tuple(READERS)


def read_mesh(path: StrPath) -> Mesh:
    """Read an STL, PLY, OBJ, OFF, GLB, VTK, VTP or XYZ file of at most 1 GiB and 5 million vertices, in file order.

    STL stores each vertex once per triangle; the duplicates are welded in order of first occurrence. A GLB file's
    meters are converted to millimeters.
    """
    path = Path(path)
    extension = path.suffix.lower()
    if extension not in READERS:
        raise InputError(f"{path}: unsupported mesh extension; expected one of {' '.join(MESH_EXTENSIONS)}")
    with reading(path, extension[1:].upper()):
        size = path.stat().st_size
        if not 0 < size <= MAX_FILE_BYTES:
            raise ValueError(f"file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}" if size else "file is empty")
        mesh = READERS[extension](path)
        check_counts(len(mesh.vertices), len(mesh.faces))
        if not len(mesh.vertices):
            raise ValueError("file has no vertices")
        if not np.isfinite(mesh.vertices).all():
            raise ValueError("some vertex coordinates are not finite")
        if len(mesh.faces) and mesh.faces.view(np.uint64).max() >= len(mesh.vertices):  # negative indices wrap around
            raise ValueError(f"a face has a vertex index out of range for {len(mesh.vertices):,} vertices")
    return mesh
