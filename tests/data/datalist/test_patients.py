import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_ext.data import InputError, split_cases


def create_cases(patients, **columns):
    return [
        {"image": index, "patient": str(patient), **{name: values[index] for name, values in columns.items()}}
        for index, patient in enumerate(patients)
    ]


def get_patients(cases):
    return {case["patient"] for case in cases}


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.integers(0, 20), max_size=40), st.integers(2, 5), st.integers(0, 9))
def test_folds_hold_out_each_patient_once_in_any_order(patients, folds, seed):
    cases = create_cases([*patients, *range(5)])
    held_out = []
    for fold in range(1, folds + 1):
        split = split_cases(cases, f"{fold}/{folds}", seed)
        assert not get_patients(split["train"]) & get_patients(split["val"])
        assert get_patients(split["val"]) == get_patients(split_cases(cases[::-1], f"{fold}/{folds}", seed)["val"])
        held_out += [case["image"] for case in split["val"]]
    assert sorted(held_out) == list(range(len(cases)))


def test_folds_are_stratified_by_class():
    cases = create_cases(range(30), label=["rare"] * 5 + ["common"] * 25)
    assert all("rare" in [case["label"] for case in split_cases(cases, f"{k}/5")["val"]] for k in range(1, 6))


def test_explicit_split_is_used_and_test_cases_are_omitted():
    split = split_cases(create_cases("abcd", split=["train", "val", "test", "train"]))
    assert (get_patients(split["train"]), get_patients(split["val"])) == ({"a", "d"}, {"b"})


def test_labs_that_share_a_patient_are_held_out_together():
    cases = create_cases("abbcd", lab="xxyyz")
    held_out = [{case["lab"] for case in split_cases(cases, f"{k}/2", by="lab")["val"]} for k in (1, 2)]
    assert sorted(held_out, key=len) == [{"z"}, {"x", "y"}]


@pytest.mark.parametrize(("fold", "cause"), [("0/5", "K from 1"), ("3", "K/N"), ("1/9", "the data has 3")])
def test_invalid_fold_is_rejected(fold, cause):
    with pytest.raises(InputError, match=cause):
        split_cases(create_cases("abc"), fold)
