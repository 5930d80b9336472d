import nibabel
import numpy as np

from monai_ext.data import inspect_lesion_case, read_cases


def write_ct_cases(directory):
    """Write and inspect two CTs of six slices, of which one and four have a lesion."""
    for case_index, lesion_slices in enumerate((1, 4)):
        mask = np.zeros((40, 40, 6), np.uint8)
        mask[10:20, 10:20, :lesion_slices] = 1
        for suffix, values in (("", 1000 * mask.astype(np.int16) - 900), ("_mask", mask)):
            nibabel.Nifti1Image(values, np.diag([0.7, 0.7, 2, 1])).to_filename(directory / f"p{case_index}{suffix}.nii")
    return read_cases(directory, inspect=inspect_lesion_case)


def write_volume_case(directory, name, image, label, spacing=(2, 2, 3), orientation=((0, 1), (1, 1), (2, 1))):
    case = {"name": name, "image": directory / f"{name}.nii", "label": directory / f"{name}_mask.nii"}
    for key, voxels in (("image", image), ("label", label)):
        nibabel.Nifti1Image(voxels, np.diag([*spacing, 1])).as_reoriented(np.array(orientation)).to_filename(case[key])
    return case
