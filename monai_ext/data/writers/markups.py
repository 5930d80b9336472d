"""Needles as 3D Slicer markups (``.mrk.json``)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.ops.needle.shape import Needle
from monai_ext.utils.files import write_json

# Slicer selects its reader by this identifier.
SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)
RAS_TO_LPS = np.array([-1, -1, 1])
CURVE_POINT_COUNT = 5


def write_needle_markups(path: Path, needles: Sequence[Needle]) -> None:
    """Write a line, or for a bent needle a curve, from the entry to the tip of each of `needles`, given in RAS mm.

    Without needles, the file has an empty point list, because Slicer cannot load a file without markups.
    """
    markups = [_build_markup(needle, number) for number, needle in enumerate(needles, 1)]
    empty = {"type": "Fiducial", "name": "No needle", "coordinateSystem": "LPS", "controlPoints": []}
    write_json(path, {"@schema": SCHEMA, "markups": markups or [empty]})


def _build_markup(needle: Needle, number: int) -> dict[str, Any]:
    is_bent = needle.bow.any()
    points = needle.at(np.linspace(0, needle.length, CURVE_POINT_COUNT if is_bent else 2)) * RAS_TO_LPS
    labels = ["entry", *["shaft"] * (len(points) - 2), "tip" if needle.tip_certain else "tip (uncertain)"]
    return {
        "type": "Curve" if is_bent else "Line",
        "name": f"Needle {number}",
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "locked": False,
        "controlPoints": [
            {"id": str(index), "label": label, "position": point.round(4).tolist(), "positionStatus": "defined"}
            for index, (label, point) in enumerate(zip(labels, points, strict=True), 1)
        ],
    }
