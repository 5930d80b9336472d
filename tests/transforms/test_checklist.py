"""Properties that every transform must have."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset, MetaTensor
from monai.transforms import Compose, RandomizableTrait, Transform

from monai_ext import transforms
from tests.transforms.cases import list_cases
from tests.transforms.file_pipelines import FILE_PIPELINES

CASES = list_cases()
# The flip-equivariant transforms, with their tolerance. Stain estimates use a subsample of the pixels.
FLIP_TOLERANCES = {
    **dict.fromkeys(["MostLikelyClass", "DropUnsureLesions", "FilterPieces"], 0),
    **dict.fromkeys(["NormalizeScan", "ActiveContour", "ApplyDenseCRF", "BlockwiseCRF", "SlideCRF"], 1e-3),
    **dict.fromkeys(["MacenkoNormalize", "ReinhardNormalize", "VahadaneNormalize", "RandHSLJitter"], 1),
}


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


def build_transform(case, seed=0, keys=None):
    transform_class = getattr(transforms, case.name + "d" * bool(keys))
    transform = transform_class(keys=keys, **case.kwargs) if keys else transform_class(**case.kwargs)
    if isinstance(transform, RandomizableTrait):
        transform.set_random_state(seed)
    return transform


def apply_transform(transform, case, convert=np.asarray):
    return transform(convert(case.sample()), *(convert(factory()) for factory in case.companions.values()))


def create_item(case):
    return {"x": case.sample(), **{key: factory() for key, factory in case.companions.items()}}


def test_output_differs_and_input_is_unmodified(case):
    inputs = create_item(case)
    result = build_transform(case)(*inputs.values())
    assert isinstance(result, np.ndarray)
    assert np.isfinite(result).all()
    assert not np.array_equal(result, case.sample())
    for key, value in create_item(case).items():
        np.testing.assert_array_equal(inputs[key], value)


def test_tensor_and_array_results_match(case):
    result = apply_transform(build_transform(case), case, torch.as_tensor)
    assert type(result) is torch.Tensor
    np.testing.assert_allclose(result, apply_transform(build_transform(case), case), atol=1e-5)


def test_metadata_is_kept(case):
    affine = torch.diag(torch.tensor([2.0, 3, 1, 1]))
    result = apply_transform(
        build_transform(case), case, lambda values: MetaTensor(values, affine.clone(), {"note": "kept"})
    )
    assert result.meta["note"] == "kept"
    assert torch.equal(result.affine.float(), affine)
    np.testing.assert_allclose(result, apply_transform(build_transform(case), case), atol=1e-5)


def test_seed_determines_result(case):
    first, repeated, other = (apply_transform(build_transform(case, seed), case) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert isinstance(build_transform(case), RandomizableTrait) == case.name.startswith("Rand")
    assert np.array_equal(first, other) != case.name.startswith("Rand")


def test_pickled_transform_gives_same_result(case):
    transform = build_transform(case, keys="x")
    copy = pickle.loads(pickle.dumps(transform))
    np.testing.assert_array_equal(copy(create_item(case))["x"], transform(create_item(case))["x"])


def test_dictionary_form_transforms_only_its_keys_identically(case):
    result = build_transform(case, keys=["x", "y"])({**create_item(case), "y": case.sample(), "other": 1})
    np.testing.assert_array_equal(result["x"], apply_transform(build_transform(case), case))
    np.testing.assert_array_equal(result["y"], result["x"])
    assert result["other"] == 1
    with pytest.raises(KeyError, match="absent"):
        build_transform(case, keys="absent")(create_item(case))
    lenient = getattr(transforms, case.name + "d")(keys="absent", allow_missing_keys=True, **case.kwargs)
    assert lenient({"other": 1}) == {"other": 1}


@pytest.mark.parametrize("case", [case for case in CASES if case.name in FLIP_TOLERANCES], ids=lambda case: case.name)
def test_transform_is_equivariant_to_flip_and_transpose(case):
    expected = apply_transform(build_transform(case), case)
    for reorient in (lambda x: np.flip(x, 1), lambda x: np.flip(x, -1), lambda x: x.swapaxes(1, -1)):
        actual = apply_transform(build_transform(case), case, lambda values, reorient=reorient: reorient(values).copy())
        np.testing.assert_allclose(actual, reorient(expected), atol=FLIP_TOLERANCES[case.name])


def test_transform_instantiates_from_config(case):
    config = {"_target_": f"monai_ext.transforms.{case.name}d", "keys": "x", **case.kwargs}
    built, direct = (
        Compose([transform]).set_random_state(0)
        for transform in (ConfigParser({"t": config}).get_parsed_content("t"), build_transform(case, keys="x"))
    )
    np.testing.assert_array_equal(built(create_item(case))["x"], direct(create_item(case))["x"])


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["forkserver", "fork"])
def test_workers_draw_independently_or_match_the_main_process(case, start_method):
    transform = build_transform(case, keys="x")
    expected = transform(create_item(case))["x"]  # so that compiled code and thread pools exist before the fork
    dataset = Dataset([create_item(case)] * 4, Compose([transform]).set_random_state(0))
    loader = DataLoader(dataset, num_workers=2, timeout=120, multiprocessing_context=start_method)
    results = [batch["x"][0].numpy() for batch in loader]
    if case.name.startswith("Rand"):
        assert len({result.tobytes() for result in results}) == 4
    else:
        for result in results:
            np.testing.assert_allclose(result, expected, atol=1 if expected.dtype == np.uint8 else 1e-4)


@pytest.mark.parametrize("name", FILE_PIPELINES)
def test_file_pipeline_in_a_forkserver_worker_matches_the_main_process(name, tmp_path):
    pipeline = FILE_PIPELINES[name]
    dataset = Dataset([pipeline.write_input(tmp_path)], Compose(pipeline.transforms))
    dataset.transform.set_random_state(0)
    # MONAI's DataLoader would reseed the worker.
    (actual,) = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=1, collate_fn=dict, multiprocessing_context="forkserver", timeout=120
    )
    np.testing.assert_allclose(pipeline.get_output(actual), pipeline.get_output(dataset[0]), atol=1e-4)


@pytest.mark.gpu
def test_gpu_agrees_with_cpu(case):
    result = apply_transform(build_transform(case), case, lambda values: torch.as_tensor(values).cuda())
    assert result.is_cuda
    np.testing.assert_allclose(
        result.cpu(), apply_transform(build_transform(case), case), atol=2 if result.dtype == torch.uint8 else 1e-2
    )


def test_every_transform_is_on_the_checklist():
    public = {name: getattr(transforms, name) for name in transforms.__all__}
    concrete = {
        name
        for name, transform_class in public.items()
        if inspect.isclass(transform_class)
        and issubclass(transform_class, Transform)
        and not inspect.isabstract(transform_class)
    }
    # Those that take files or meshes instead of arrays have separate tests.
    in_pipelines = {type(step).__name__ for pipeline in FILE_PIPELINES.values() for step in pipeline.transforms}
    listed = {case.name for case in CASES} | {name.removesuffix("d") for name in in_pipelines}
    assert concrete - listed - {name + "d" for name in listed} == {"DictionaryTransform", "RandDictionaryTransform"}
