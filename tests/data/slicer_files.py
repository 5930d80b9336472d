import numpy as np


def write_nrrd(path, voxels, origin=(0, 0, 0), segments=(), directions="(1,0,0) (0,1,0) (0,0,1)"):
    """Write (X, Y, Z) or (layers, X, Y, Z) uint8 voxels. Each of `segments` is a dictionary of Slicer's fields."""
    is_layered = voxels.ndim == 4
    lines = [
        "NRRD0004",
        "type: unsigned char",
        f"dimension: {voxels.ndim}",
        "space: left-posterior-superior",
        "sizes: " + " ".join(map(str, voxels.shape)),
        "space directions: " + "none " * is_layered + directions,
        "kinds: " + "list " * is_layered + "domain domain domain",
        "encoding: raw",
        "space origin: ({},{},{})".format(*origin),
    ]
    lines += [f"Segment{index}_{key}:={text}" for index, fields in enumerate(segments) for key, text in fields.items()]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + voxels.astype(np.uint8).tobytes("F"))
    return path


def describe_segment(name, value=1, layer=0, **fields):
    return {"Name": name, "LabelValue": value, "Layer": layer, **fields}
