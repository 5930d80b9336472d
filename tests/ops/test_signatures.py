import numpy as np

from monai_ext.ops.signatures import compute_image_signature, find_similar_signatures
from monai_ext.phantoms import lesion_phantom


def test_slices_with_the_same_anatomy_match_only_a_rotated_copy():
    images = [lesion_phantom(seed=seed)[0] for seed in range(30)]
    stored, queries = (
        [compute_image_signature(np.rot90(image, turn_count)[None]) for image in images] for turn_count in (0, 1)
    )
    matches = find_similar_signatures(queries, stored, 72, 2)  # half as much again as the distance in use
    assert [indices.tolist() for indices in matches] == [[index] for index in range(30)]


def test_blank_and_symmetric_images_have_no_signature():
    radii = np.hypot(*np.mgrid[-40:41, -40:41])
    assert [compute_image_signature(values[None]) for values in (0 * radii, np.sin(radii))] == [None, None]
