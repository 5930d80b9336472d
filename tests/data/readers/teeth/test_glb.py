import json
import struct

import numpy as np
import pytest
import trimesh

from monai_ext.data import InputError, read_jaw_labels, read_mesh
from tests.data.readers.teeth.labeled_jaws import LABELS, MESH
from tests.data.readers.teeth.mesh_samples import FACES, VERTICES, write_file


def encode_glb(colors, nodes, **fields):
    """Encode `VERTICES` with uint16 `colors`, as two primitives that share them."""
    arrays = [np.float32(VERTICES), np.uint16(colors), np.uint32(FACES[:2]), np.uint32(FACES[2])]
    offsets = np.cumsum([0, *(array.nbytes for array in arrays)]).tolist()
    types = [(5126, "VEC3", 6), (5123, "VEC4", 6), (5125, "SCALAR", 6), (5125, "SCALAR", 3)]
    header = {
        "asset": {"version": "2.0"},
        "buffers": [{"byteLength": offsets[-1]}],
        "bufferViews": [
            {"buffer": 0, "byteOffset": offset, "byteLength": array.nbytes}
            for offset, array in zip(offsets, arrays, strict=False)
        ],
        "accessors": [
            {"bufferView": index, "componentType": code, "type": name, "count": count}
            for index, (code, name, count) in enumerate(types)
        ],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0, "COLOR_0": 1}, "indices": i} for i in (2, 3)]}],
        "nodes": nodes,
        "scenes": [{"nodes": [0]}],
    }
    text, body = json.dumps(header | fields).encode(), b"".join(array.tobytes() for array in arrays)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(body), b"BIN") + body
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


# 127 in sRGB is 0.2122 in linear light.
@pytest.mark.parametrize("red", [127 * 257, round(0.2122 * 65535)])
def test_nested_transforms_meters_and_16_bit_colors_are_applied(tmp_path, red):
    quarter_turn = {"rotation": [0, 0, 0.5**0.5, 0.5**0.5], "translation": [1, 2, 3], "mesh": 0}
    content = encode_glb([[red, 65535, 0, 65535]] * 6, [{"scale": [0.001] * 3, "children": [1]}, quarter_turn])
    mesh = read_mesh(path := write_file(tmp_path / "a.glb", content))
    np.testing.assert_allclose(mesh.vertices, [[1 - y, 2 + x, 3 + z] for x, y, z in VERTICES], atol=1e-9)
    assert mesh.faces.tolist() == FACES
    assert read_jaw_labels(path).vertices.tolist() == [21] * 6


@pytest.mark.parametrize("unit", [1, 0.001])
def test_jaw_in_meters_or_millimeters_keeps_order_and_labels(tmp_path, unit):
    attributes = {"_LABEL": LABELS.astype(np.float32)}
    trimesh.Trimesh(MESH.vertices * unit, MESH.faces, vertex_attributes=attributes, process=False).export(
        path := tmp_path / "a.glb"
    )
    np.testing.assert_allclose(read_mesh(path).vertices, MESH.vertices, atol=1e-4)
    np.testing.assert_array_equal(read_mesh(path).faces, MESH.faces)
    np.testing.assert_array_equal(read_jaw_labels(path).vertices, LABELS)


@pytest.mark.parametrize(
    ("fields", "end", "cause"),
    [
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, None, "compressed"),
        ({"buffers": [{"uri": "other.bin"}]}, None, "external file"),
        ({"scenes": [{"nodes": []}]}, None, "no surface"),
        ({}, -4, "truncated"),
    ],
)
def test_unreadable_geometry_is_rejected(tmp_path, fields, end, cause):
    with pytest.raises(InputError, match=f"a.glb: .*{cause}"):
        read_mesh(write_file(tmp_path / "a.glb", encode_glb(np.zeros((6, 4)), [{"mesh": 0}], **fields)[:end]))
