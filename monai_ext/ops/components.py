"""Connected components and bounding boxes of boolean masks."""

import numpy as np
from scipy import ndimage, sparse

SLAB_PIXELS = 2**23


def label_components(mask: np.ndarray) -> np.ndarray:
    """Number the connected components of `mask` from 1, with full connectivity: diagonal neighbors are connected."""
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[0]


def label_foreground_pixels(mask: np.ndarray) -> np.ndarray:
    """Compute ``label_components(mask)[mask]`` slab by slab, which saves 4 bytes for each background pixel."""
    row_count = max(1, SLAB_PIXELS // mask[0].size)
    if len(mask) <= row_count + 1:
        return label_components(mask)[mask]
    ids, links, shared_ids, id_count = [], [], None, 0
    for start in range(0, len(mask), row_count):
        slab = mask[start : start + row_count + 1]  # its last row is the first of the next slab
        components = label_components(slab)
        if shared_ids is not None:
            links.append([shared_ids, components[0][slab[0]] + id_count])
        ids.append(components[:row_count][slab[:row_count]] + id_count)
        shared_ids = components[-1][slab[-1]] + id_count
        id_count += int(components.max())
    edges = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(id_count + 1,) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1][np.concatenate(ids)]


def find_bounding_box(mask: np.ndarray, margin: int = 0) -> tuple[slice, ...]:
    """Return the bounding box of a boolean `mask`, extended by `margin` pixels, or () if the mask is empty."""
    box = []
    for _ in range(mask.ndim):
        indices = np.flatnonzero(mask.any(tuple(range(1, mask.ndim)))).tolist()
        if not indices:
            return ()
        box.append(slice(max(0, indices[0] - margin), indices[-1] + 1 + margin))
        mask = mask[indices[0] : indices[-1] + 1].any(0)
    return tuple(box)
