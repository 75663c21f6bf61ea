"""Derivatives where finite differences cannot go: zeros, ties, infinities and unused NaNs."""

import itertools

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.arrays import devices
from minigrad.nn.linear import affine

la = np.linalg


def gradient(f, x):
    """The sum is doubled on the way, so that a rule which forgets the incoming gradient fails."""
    return mg.grad(lambda x: 2 * f(x).sum())(mg.tensor(x, float)).numpy() / 2


def hessian(f, x):
    return mg.hessian(lambda x: f(x).sum())(mg.tensor(x, float)).numpy()


# A warning fails a test, so none of these may divide by zero on the way.
CORNERS = {
    "powers at 0": (lambda x: x**0 + x**1 + x**2, [0, 3], [1, 7]),
    "an array of powers at 0": (lambda x: x ** [0, 1, 2], [0, 0, 0], [0, 1, 0]),
    "powers of 0": (lambda x: 0**x + np.power([0.0], x), [0, 2], [0, 0]),
    "abs": (abs, [-1, 0, 1], [-1, 0, 1]),
    "fabs": (np.fabs, [0], [0]),
    "copysign": (lambda x: np.copysign(x, -1), [-1, 0, 1], [1, 0, -1]),
    "relu": (mg.relu, [-1, 0, 1], [0, 0, 1]),
    "sinc": (np.sinc, [0], [0]),
    "hypot": (lambda x: np.hypot(x[0], x[1]), [0, 0], [0, 0]),
    "arctan2": (lambda x: np.arctan2(x[0], x[1]), [0, 0], [0, 0]),
    "arctan2, far out": (lambda x: 1e200 * np.arctan2(x[0], x[1]), [0, 1e200], [1, 0]),
    "arcsinh, far out": (lambda x: 1e200 * np.arcsinh(x), [1e200], [1]),
    "norm": (lambda x: la.norm(x, axis=1), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "p-norms": (lambda x: sum(la.norm(x, p) for p in (0.5, 1, 3, inf)), [0, 0], [0, 0]),
    "matrix norms": (lambda x: la.norm(x, 2) + la.norm(x, "nuc"), [[0, 0]], [[0, 0]]),
    "std": (np.std, [5, 5, 5], [0, 0, 0]),
    "sigmoid": (mg.sigmoid, [-1000, 0, 1000], [0, 0.25, 0]),
    "softplus": (mg.softplus, [-1000, 0, 1000], [0, 0.5, 1]),
    "logaddexp": (lambda x: np.logaddexp(x, 0), [-1000, 0, 1000], [0, 0.5, 1]),
    "logaddexp of large ties": (lambda x: np.logaddexp(x[0], x[1]), [1e20, 1e20], [0.5, 0.5]),
    "logaddexp of -inf": (lambda x: np.logaddexp(x[0], x[1]), [-inf, -inf], [0, 0]),
    "logsumexp of -inf": (mg.logsumexp, [-inf, -inf], [0, 0]),
    "masked logits": (lambda x: -mg.log_softmax(x)[2], [-inf, 0, np.log(3)], [0, 0.25, -0.25]),
    "max": (np.max, [2, 2, 1], [0.5, 0.5, 0]),
    "min by rows": (lambda x: x.min(1), [[1, 1], [1, 2]], [[0.5, 0.5], [1, 0]]),
    "max of NaN": (np.max, [1, nan], [0, 1]),
    "maximum of one tensor": (lambda x: np.maximum(x, x), [1], [1]),
    "maximum": (lambda x: np.maximum(x, 0), [-1, 0, 1, nan], [0, 0.5, 1, 1]),
    "fmax": (lambda x: np.fmax(x[0], x[1]), [nan, 1], [0, 1]),
    "clip": (lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "sort": (lambda x: np.sort(x) * [1, 10, 100], [2, 1, 2], [10, 1, 100]),
    "median": (np.median, [4, 1, 3, 2], [0, 0, 0.5, 0.5]),
    "interp": (lambda x: np.interp(x, [0, 1, 2], [0, 1, 4]), [-1, 0, 1, 2, 3], [0, 1, 3, 3, 0]),
    "repeated indices": (lambda x: x[[2, 0, 2]] * [1, 10, 100], [1, 2, 3], [10, 0, 101]),
    "prod with a zero": (np.prod, [2, 0, 3], [0, 6, 0]),
    "prod with two zeros": (np.prod, [0, 0, 3], [0, 0, 0]),
    "cumprod": (np.cumprod, [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
    "nanmean": (np.nanmean, [1, nan, 2], [0.5, 0, 0.5]),
    "nanmax": (lambda x: np.nanmax(x, 1), [[1, nan], [nan, nan]], [[1, 0], [0, 0]]),
    "nan_to_num": (lambda x: np.nan_to_num(x), [nan, inf, -inf, 1], [0, 0, 0, 1]),
    "singular det": (la.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "large singular det": (la.det, np.diag([0, 1, 2, 3, -4]), np.diag([-24, 0, 0, 0, 0])),
    "equal eigenvalues": (lambda x: la.eigvalsh(x) ** 2, np.eye(3), 2 * np.eye(3)),
    "equal singular values": (la.svdvals, np.eye(3, 2), np.eye(3, 2)),
    "a singular value of 0": (la.svdvals, np.diag([1, 0]), np.diag([1, 0])),
    "the triangle that is read": (la.cholesky, [[1, 9], [0, 1]], [[0.5, 0], [1, 0.5]]),
}


@pytest.mark.parametrize("name", CORNERS)
def test_gradient(device, name):
    f, x, expected = CORNERS[name]
    assert_allclose(gradient(f, x), expected, atol=1e-12)


def test_second_derivatives_at_zero():
    assert_array_equal(hessian(lambda x: x**0 + x**1 + x**2, [0, 3]), 2 * np.eye(2))
    assert_array_equal(hessian(lambda x: x ** [0, 1, 2], [0, 0, 0]), np.diag([0, 0, 2]))
    assert_array_equal(hessian(lambda x: np.where(x < 1, x, 0) ** 2, [0]), [[2]])
    assert_array_equal(hessian(lambda x: np.square(x)[0] + np.square(x[0]), [0]), [[4]])
    assert_allclose(hessian(np.sinc, [0]), [[-(np.pi**2) / 3]])


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (np.prod, [0.0, 2.0, 0.0]),
        (np.cumprod, [2.0, 0.0, 3.0, 0.0, 5.0, -1.0]),
        (la.det, np.zeros((2, 2))),
        (la.det, np.arange(9.0).reshape(3, 3)),
        (la.det, np.ones((4, 4))),
        (la.det, np.eye(5)),
    ],
)
def test_polynomials_are_smooth_at_zeros_to_third_order(f, x):
    assert mg.gradcheck(f, np.array(x), order=3)


def test_pinv_among_matrices_of_one_rank():
    assert mg.gradcheck(lambda u, v: la.pinv(np.outer(u, v), 1e-9), np.arange(3.0), np.ones(2))


def test_values_in_the_tails():
    x = mg.tensor([-1000.0, 0.0, 1000.0])
    assert mg.sigmoid(x).tolist() == [0, 0.5, 1]
    assert mg.softplus(x).tolist() == [0, np.log(2), 1000]
    assert mg.softmax(x).tolist() == [0, 0, 1]
    assert mg.log_softmax(x).tolist() == [-2000, -1000, 0]
    assert mg.logsumexp(mg.tensor([[-inf, -inf], [1000, -inf]]), 1).tolist() == [-inf, 1000]
    assert mg.softmax(mg.tensor([-inf, -inf])).tolist() == [0, 0]
    assert np.isnan(np.median(mg.tensor([1.0, 2.0, nan])))
    assert np.mean(mg.tensor(np.full(100, 1000), np.float16)).item() == 1000


def test_broadcasting():
    a, b = mg.grad(lambda a, b: (a * b).sum(), (0, 1))(np.array([[1], [2]]), np.array([[1, 2, 3]]))
    assert (a.tolist(), b.tolist()) == ([[6], [6]], [[3, 3, 3]])


def test_empty_inputs():
    x = mg.tensor(np.zeros((2, 0)), requires_grad=True)
    results = [x.sum(1), x.prod(1), mg.logsumexp(x, 1), la.norm(x, axis=1), la.norm(x, inf, 1)]
    assert [y[0].item() for y in results] == [0, 1, -inf, 0, 0]
    for y in [*results, mg.softmax(x), mg.log_softmax(x)]:
        assert mg.gradients(y.sum(), [x])[0].shape == (2, 0)
    with pytest.raises(ValueError, match="zero-size"):
        x.max(1)


CHOOSERS = {
    "where": lambda y, keep: np.where(keep, y, 0),
    "mask": lambda y, keep: y[keep],
    "slice": lambda y, keep: y[1:],
    "replace": lambda y, keep: mg.replace(y, 0, 0),
    "nansum": lambda y, keep: np.nansum(y),
}
BETWEEN = {
    "nothing": lambda h, w: h * w,
    "matmul": lambda h, w: h @ np.outer(w, w),
    "matmul from the left": lambda h, w: (np.outer(w, w) @ h.T).T,
    "einsum": lambda h, w: np.einsum("ij,j,k->ik", h, w, w),
    "Linear": lambda h, w: affine(h, np.outer(w, w), w),
    "norm": lambda h, w: h / la.norm(h * w, axis=1, keepdims=True),
    "std": lambda h, w: h * np.std(h * w, axis=1, keepdims=True),
    "prod": lambda h, w: h * np.prod(h * w, axis=1, keepdims=True),
    "cumprod": lambda h, w: np.cumprod(h * w, axis=1),
    "softmax": lambda h, w: w * mg.softmax(h * w),
    "log_softmax": lambda h, w: mg.log_softmax(h * w),
    "logsumexp": lambda h, w: h * mg.logsumexp(h * w, 1, keepdims=True),
}


@pytest.mark.parametrize(("chooser", "between"), list(itertools.product(CHOOSERS, BETWEEN)))
def test_a_row_of_nan_that_is_not_used_changes_no_derivative(chooser, between):
    x, w = np.array([[-2.0, -1.0], [4.0, 1.0]]), np.array([0.5, 2.0])

    def with_the_row(both):
        return CHOOSERS[chooser](BETWEEN[between](np.sqrt(both[0]), both[1]), x > 0).sum()

    def without_it(both):
        return BETWEEN[between](np.sqrt(both[0][1:]), both[1]).sum()

    for derivative in (lambda f: mg.grad(f)([x, w]), lambda f: mg.hvp(f, [x, w], [x, w])):
        with np.errstate(invalid="ignore"):
            found = derivative(with_the_row)
        for a, b in zip(found, derivative(without_it), strict=True):
            assert_allclose(a, b, atol=1e-12)


@pytest.mark.parametrize(
    ("f", "x", "slope"), [(np.sqrt, -2, 0.25), (np.log, 0, 0.25), (lambda x: 1 / x, 0, -1 / 16)]
)
def test_the_branch_not_taken(device, f, x, slope):
    def branched(x):
        return np.where(x > 0, f(x), 3 * x)

    with np.errstate(all="ignore"):
        assert gradient(branched, [x, 4]).tolist() == [3, slope]
        assert mg.jvp(branched, mg.tensor([x, 4.0]), [1, 1])[1].tolist() == [3, slope]


def test_a_nan_that_is_used_is_not_hidden(device):
    rows = devices.asarray([[nan, 1.0], [2.0, 3.0]])
    assert_array_equal(gradient(lambda w: (rows @ w)[0], [1, 1]), [nan, 1])
    assert_array_equal(gradient(lambda w: (rows @ w)[1], [1, 1]), [2, 3])
    assert np.isnan(gradient(lambda x: mg.softmax(x)[0], [1, nan])[0])


def test_clip_promotes_all_three_at_once_and_ignores_a_bound_out_of_range():
    small = mg.tensor(np.array([0, 5, 200], np.uint8))
    assert np.clip(small, -1, 100).numpy().tolist() == [0, 5, 100]
    a, low, high = np.ones(2, np.int16), np.zeros(2, np.uint16), np.ones(2, np.float32)
    assert np.clip(mg.tensor(a), low, high).dtype == np.clip(a, low, high).dtype


@pytest.mark.parametrize(("shape", "axis"), [((2000,), 0), ((40, 60), 1), ((60, 40), 0)])
def test_a_large_sort_is_stable_where_only_some_rows_have_ties(shape, axis):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(2, *shape))
    x[:20] = x[:20].round()
    ranks = np.argsort(np.argsort(x, axis, kind="stable"), axis)
    found = mg.grad(lambda x: (np.sort(x, axis) * weights).sum())(x)
    np.testing.assert_array_equal(found, np.take_along_axis(weights, ranks, axis))


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_repeated_and_negative_rows_of_a_wide_table_each_get_their_gradient(dtype):
    rows = np.array([[3, -1], [0, 3]], dtype)  # 3 × 100 does not fit an int8
    weights = np.arange(400.0).reshape(2, 2, 20, 5)
    found = mg.grad(lambda table: (table[rows] * weights).sum())(np.ones((4, 20, 5)))
    expected = np.zeros((4, 20, 5))
    expected[0], expected[3] = weights[1, 0], weights[0, 0] + weights[0, 1] + weights[1, 1]
    assert_array_equal(found, expected)


@pytest.mark.parametrize("bound", [np.array, mg.tensor])
@pytest.mark.parametrize("index", [lambda part: part, lambda part: (..., part)])
def test_a_slice_keeps_the_bounds_that_it_had(bound, index):
    x, stop = mg.tensor(np.ones(4), requires_grad=True), bound(np.array(2))
    total = x[index(slice(None, stop))].sum()
    stop += 2
    total.backward()
    assert_array_equal(x.grad.numpy(), [1, 1, 0, 0])


def test_a_products_gradient_survives_a_subnormal_on_the_way():
    assert_allclose(mg.grad(np.prod)(np.float32([1e-22, 3e-23, 1e30]))[:2], [3e7, 1e8], 1e-6)


def test_the_huber_loss_has_a_gradient_for_its_threshold():
    slope = mg.grad(lambda delta: mg.nn.huber_loss(np.array([-3, 0.1]), np.zeros(2), "sum", delta))
    assert slope(1.0) == 2  # of δ(3 − δ/2)


def test_the_tanh_gelu_of_small_integers_does_not_overflow():
    assert_allclose(mg.nn.gelu(np.array([12, 20], np.int8), "tanh"), [12, 20])
