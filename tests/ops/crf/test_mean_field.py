import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.special import softmax, xlogy

from monai_ext.ops import GaussianKernel, dense_crf, dense_crf_trace
from monai_ext.ops.crf import window

SHAPES = [(150,), (21, 26), (7, 9, 8)]


def create_problem(shape, classes=3, seed=0):
    """Return noisy probabilities of smooth regions, two features that correlate with the regions, and the labels."""
    rng = np.random.default_rng(seed)
    labels = np.stack([gaussian_filter(rng.normal(size=shape), 3) for _ in range(classes)]).argmax(0)
    logits = 1.5 * np.moveaxis(np.eye(classes)[labels], -1, 0) + rng.normal(size=(classes, *shape))
    return softmax(logits, 0), 2 * labels + 0.4 * rng.normal(size=(2, *shape)), labels


def run_brute_force(probabilities, kernels, iterations, mask=None):
    """Run mean field over all cell pairs, and return the result and its KL divergence."""
    inside = np.ones(probabilities.shape[1:], bool) if mask is None else mask
    pairs = 0
    for kernel in kernels:
        points = np.argwhere(inside) / kernel.sigma
        if kernel.features is not None:
            points = np.hstack([points, kernel.features[:, inside].T / kernel.feature_sigma])
        squares = (points**2).sum(1)
        affinity = np.exp(points @ points.T - 0.5 * (squares + squares[:, None]))
        pairs = pairs + kernel.weight * affinity / np.sqrt(np.outer(affinity.sum(1), affinity.sum(1)))
    prior = beliefs = probabilities[:, inside]
    for _ in range(iterations):
        beliefs = prior * np.exp(beliefs @ pairs)
        beliefs /= beliefs.sum(0)
    result = probabilities.copy()
    result[:, inside] = beliefs
    unary_term = (xlogy(beliefs, beliefs) - xlogy(beliefs, prior)).sum()
    return result, unary_term + (pairs * (1 - beliefs.T @ beliefs)).sum() / 2


def create_kernels(features, sigma=1.5):
    return [
        GaussianKernel(1, sigma),
        GaussianKernel(2, sigma, features, (1, 2)),
        GaussianKernel(1, sigma, features[:1]),
    ]


def run_with_autograd(probabilities, kernels, *arguments, **options):
    inputs = torch.tensor(probabilities, dtype=torch.float32, requires_grad=True)
    return dense_crf(inputs, kernels, *arguments, **options).detach().numpy()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kernel_slice", [slice(0, 1), slice(1, 2), slice(0, 3)], ids=["smooth", "appearance", "all"])
def test_exact_kernels_match_brute_force(shape, masked, kernel_slice):
    probabilities, features, _ = create_problem(shape)
    mask = np.random.default_rng(1).random(shape) < 0.7 if masked else None
    kernels = create_kernels(features, (1.5, 1.0, 2.0)[: len(shape)])[kernel_slice]
    error = np.abs(
        dense_crf(probabilities, kernels, 5, mask=mask) - run_brute_force(probabilities, kernels, 5, mask)[0]
    )
    assert error.max() < 0.02
    assert error.mean() < 1e-3


def test_untruncated_window_matches_brute_force():
    probabilities, features, _ = create_problem((12, 14))
    kernels = create_kernels(features, sigma=6)
    result, trace = dense_crf_trace(probabilities, kernels)
    expected, divergence = run_brute_force(probabilities, kernels, 30)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    assert trace[-1] == pytest.approx(divergence, rel=1e-4)
    assert trace[0] == pytest.approx(run_brute_force(probabilities, kernels, 0)[1], rel=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_lattice_approximates_brute_force(shape):
    probabilities, features, _ = create_problem(shape)
    kernels = create_kernels(features, sigma=4)

    def compute_error(sigma_factor):
        reference = run_brute_force(probabilities, create_kernels(features, 4 * sigma_factor), 5)[0]
        return np.abs(dense_crf(probabilities, kernels, 5, filtering="lattice") - reference).mean()

    assert compute_error(1) < 0.01
    assert compute_error(1) < min(compute_error(0.7), compute_error(1.4))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("filtering", "classes"), [("exact", 3), ("lattice", 3), ("lattice", 11)])
def test_torch_and_numba_implementations_match(shape, filtering, classes):
    probabilities, features, _ = create_problem(shape, classes)
    arguments = (probabilities, create_kernels(features), 5)
    options = {"filtering": filtering, "mask": np.random.default_rng(1).random(shape) < 0.8}
    np.testing.assert_allclose(run_with_autograd(*arguments, **options), dense_crf(*arguments, **options), atol=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("filtering", ["exact", "lattice"])
def test_gpu_matches_cpu(filtering):
    probabilities, features, _ = create_problem((21, 26))
    kernels = [*create_kernels(features), GaussianKernel(1, 4)]
    result = dense_crf(torch.tensor(probabilities).float().cuda(), kernels, 5, filtering=filtering)
    assert result.is_cuda
    np.testing.assert_allclose(result.cpu(), dense_crf(probabilities, kernels, 5, filtering=filtering), atol=2e-4)


@pytest.mark.parametrize("run", [dense_crf, run_with_autograd])
@pytest.mark.parametrize("limit", [0, 40_000])
def test_recomputed_weights_match_cached_weights(monkeypatch, run, limit):
    probabilities, features, _ = create_problem((21, 26))
    expected = run(probabilities, create_kernels(features), 4)
    monkeypatch.setattr(window, "MAX_WEIGHT_BYTES", limit)
    monkeypatch.setattr(window, "CHUNK_PAIRS", 10_000)
    np.testing.assert_allclose(run(probabilities, create_kernels(features), 4), expected, atol=1e-5)


@pytest.mark.parametrize("limit", [100_000, window.MAX_WEIGHT_BYTES])
def test_result_is_independent_of_thread_count(monkeypatch, limit):
    probabilities, features, _ = create_problem((90, 40))
    unpartitioned = dense_crf(probabilities, create_kernels(features), 4)
    monkeypatch.setattr(window, "MAX_WEIGHT_BYTES", limit)
    monkeypatch.setattr(window, "MIN_PARTITION_PAIRS", 1)
    results = []
    for threads in (1, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(dense_crf(probabilities, create_kernels(features), 4))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], unpartitioned, atol=1e-4)


@pytest.mark.parametrize(("sigma", "expected_filtering"), [(2, "exact"), (30, "lattice")])
def test_auto_filtering_selects_by_sigma(sigma, expected_filtering):
    probabilities, features, _ = create_problem((90, 90))
    kernels = [GaussianKernel(3, sigma, features)]
    np.testing.assert_array_equal(
        dense_crf(probabilities, kernels, 2), dense_crf(probabilities, kernels, 2, filtering=expected_filtering)
    )


@pytest.mark.parametrize("filtering", ["exact", "lattice"])
def test_gradients_match_finite_differences(filtering):
    probabilities, features, _ = create_problem((4, 5), classes=2)

    def refine_logits(logits, weight, features):
        kernels = [GaussianKernel(weight, 1.3, features), GaussianKernel(weight, 2.1)]
        return dense_crf(logits.softmax(0), kernels, 2, filtering=filtering)

    inputs = [torch.tensor(part, requires_grad=True) for part in (np.log(probabilities), np.array(1.5), features)]
    assert torch.autograd.gradcheck(refine_logits, inputs, fast_mode=True)


def test_both_solvers_reduce_divergence_and_label_errors():
    probabilities, features, labels = create_problem((40, 40))
    kernels = create_kernels(features, 2)
    standard, standard_trace = dense_crf_trace(probabilities, kernels)
    proximal, proximal_trace = dense_crf_trace(probabilities, kernels, solver="proximal")
    assert len(standard_trace) == len(proximal_trace) == 31
    assert np.diff(standard_trace).max() < 1e-3
    assert proximal_trace[1] != standard_trace[1]
    assert proximal_trace[-1] == pytest.approx(standard_trace[-1], rel=0.005)
    assert np.abs(proximal - standard).mean() < 0.005
    assert (proximal.argmax(0) != labels).sum() < 0.3 * (probabilities.argmax(0) != labels).sum()


@pytest.mark.parametrize("run", [dense_crf, run_with_autograd])
def test_one_hot_cells_are_unchanged(run):
    probabilities, features, _ = create_problem((12, 70))
    probabilities[:, :, 15:] = np.array([0, 0, 1])[:, None, None]  # void
    probabilities[:, 3, 3] = 0.5, 0.5, 0
    kernels = create_kernels(features)
    result = run(probabilities, kernels, 5)
    np.testing.assert_array_equal(result[:, :, 15:], probabilities[:, :, 15:])
    assert result[2, 3, 3] == 0
    np.testing.assert_allclose(result, run_brute_force(probabilities, kernels, 5)[0], atol=0.01)


def test_probabilities_slightly_out_of_range_are_clamped():
    tumor = np.array([0.2, 1 + 1e-6, 0.3, -1e-6, 0.4])
    result = dense_crf(np.stack([1 - tumor, tumor]), [GaussianKernel(50, 2)])
    np.testing.assert_allclose(result[1], [0, 1, 0, 0, 0], atol=1e-3)


def test_gradients_are_finite_at_zero_and_one():
    inputs = torch.tensor([[0, 0.3, 1, 0.6], [1, 0.7, 0, 0.4]], requires_grad=True)
    dense_crf(inputs, [GaussianKernel(2, 1)], solver="proximal")[1].sum().backward()
    assert inputs.grad.isfinite().all()
    assert inputs.grad.abs().max() > 0


def test_cells_outside_mask_are_ignored():
    probabilities, features, _ = create_problem((10, 16))
    mask = np.broadcast_to(np.arange(16) < 9, (10, 16))
    expected = dense_crf(probabilities[..., :9], create_kernels(features[..., :9]))
    probabilities[:, ~mask] = features[:, ~mask] = np.nan
    result = dense_crf(probabilities, create_kernels(features), mask=mask)
    np.testing.assert_allclose(result[..., :9], expected, atol=1e-4)
    assert np.isnan(result[..., 9:]).all()


@pytest.mark.parametrize("filtering", ["exact", "lattice"])
@pytest.mark.parametrize(("shape", "sigma"), [((1,), 2), ((1, 9), 2), ((5, 1, 4), 1e9), ((6, 6), 1e-9)])
def test_degenerate_shapes_and_sigmas_match_brute_force(shape, sigma, filtering):
    probabilities, features, _ = create_problem(shape)
    kernels = create_kernels(features, sigma)
    expected = run_brute_force(probabilities, create_kernels(features, max(sigma, 0.01)), 2)[0]
    tolerance = 0.01 if filtering == "exact" else 0.15
    np.testing.assert_allclose(dense_crf(probabilities, kernels, 2, filtering=filtering), expected, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [{"kernels": []}, {"kernels": [GaussianKernel(0, 1)]}, {"iterations": 0}, {"mask": np.zeros((6, 6))}],
)
def test_trivial_problem_returns_copy(options):
    probabilities = torch.tensor(create_problem((6, 6))[0])
    result = dense_crf(probabilities, **{"kernels": [GaussianKernel(1, 1)], **options})
    torch.testing.assert_close(result, probabilities, atol=1e-6, rtol=0)
    assert result.data_ptr() != probabilities.data_ptr()


def test_container_type_and_dtype_are_preserved():
    probabilities, features, _ = create_problem((8, 9))
    image = (features * 20 + 50).astype(np.uint16)
    expected = dense_crf(probabilities, [GaussianKernel(2, 1, image.astype(float), 20)], 3)
    kernels = [GaussianKernel(2, 1, image, 20)]
    negative_strides = probabilities[:, ::-1].astype(">f4")[:, ::-1]
    for inputs in (negative_strides, torch.tensor(probabilities).half(), torch.tensor(probabilities)):
        result = dense_crf(inputs, kernels, 3)
        assert (type(result), result.dtype.itemsize) == (type(inputs), inputs.dtype.itemsize)
        np.testing.assert_allclose(result, expected, atol=5e-3)


UNIFORM = np.full((2, 4, 5), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GaussianKernel(-1, 1), "weight must be"),
        (lambda: GaussianKernel("3", 1), "weight must be"),
        (lambda: GaussianKernel(1, (1, 0)), "sigma must be"),
        (lambda: GaussianKernel(1, 1, feature_sigma=np.nan), "feature_sigma must be"),
        (lambda: dense_crf(UNIFORM[:1], []), r"2 or more classes.*\(1, 4, 5\)"),
        (lambda: dense_crf(UNIFORM[..., None, None], []), "1 to 3 spatial axes"),
        (lambda: dense_crf(UNIFORM - 1, []), "apply a softmax"),
        (lambda: dense_crf(UNIFORM * np.nan, []), "got NaN"),
        (lambda: dense_crf(UNIFORM.T, []), "sum to 1"),
        (lambda: dense_crf(UNIFORM, GaussianKernel(1, 1)), "list of GaussianKernel"),
        (lambda: dense_crf(UNIFORM, [GaussianKernel(1, (1, 2, 3))]), r"each spatial axis \(2\), got 3"),
        (lambda: dense_crf(UNIFORM, [GaussianKernel(1, 1, UNIFORM.T)]), r"\(channels, 4, 5\), got \(5, 4, 2\)"),
        (lambda: dense_crf(UNIFORM, [GaussianKernel(1, 1, UNIFORM * np.nan)]), "must be finite"),
        (lambda: dense_crf(UNIFORM, [GaussianKernel(1, 1, UNIFORM, (1, 2, 3))]), r"each channel \(2\)"),
        (lambda: dense_crf(UNIFORM, [], mask=UNIFORM), "mask shaped"),
        (lambda: dense_crf(UNIFORM, [], -1), "iterations"),
        (lambda: dense_crf(UNIFORM, [], solver="adam"), "standard, proximal"),
        (lambda: dense_crf(UNIFORM, [], filtering="fast"), "auto, exact, lattice"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
