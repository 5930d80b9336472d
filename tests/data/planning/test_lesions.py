from monai_ext.data import plan_lesion_training
from tests.data.segmentation_cases import write_ct_cases


def test_ct_is_detected_and_windowed_around_lesions(tmp_path):
    ct_cases = write_ct_cases(tmp_path)
    plan = plan_lesion_training(ct_cases, ct_cases)
    assert (plan["window"], plan["spacing"], plan["patch_size"]) == ([-900, 100], 0.7, 48)
    assert (plan["stem_stride"], plan["subpixel"]) == (2, True)
    assert plan_lesion_training(ct_cases, ct_cases, modality="mr")["window"] is None
