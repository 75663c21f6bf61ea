"""Derivatives in the tails, at extreme scales, at low precision and where none exists."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg

la = np.linalg
X = np.array([1.0, -2.0, 4.0])


def both_modes(f, x):
    """The gradient of a scalar function, by reverse and by forward mode."""
    x = np.asarray(x)
    steps = np.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
    return mg.grad(f)(x), np.reshape([mg.jvp(f, x, step)[1] for step in steps], x.shape)


TAILS = {  # the function, and its first and second derivatives where |x| is large
    "sigmoid": (mg.sigmoid, lambda x: np.exp(-abs(x)), lambda x: -np.sign(x) * np.exp(-abs(x))),
    "tanh": (
        lambda x: np.tanh(x / 2),
        lambda x: 2 * np.exp(-abs(x)),
        lambda x: -2 * np.sign(x) * np.exp(-abs(x)),
    ),
    "softmax": (
        lambda x: mg.softmax(np.stack([x, 0]))[0],
        lambda x: np.exp(-abs(x)),
        lambda x: -np.sign(x) * np.exp(-abs(x)),
    ),
    "log_softmax": (
        lambda x: mg.log_softmax(np.stack([x, 0]))[0],
        lambda x: 1 / (1 + np.exp(x)),
        lambda x: -np.exp(-abs(x)),
    ),
    "softplus": (mg.softplus, lambda x: 1 / (1 + np.exp(-x)), lambda x: np.exp(-abs(x))),
    "logaddexp": (
        lambda x: np.logaddexp(x, 0),
        lambda x: 1 / (1 + np.exp(-x)),
        lambda x: np.exp(-abs(x)),
    ),
    "logsumexp": (
        lambda x: mg.logsumexp(np.stack([x, 0])),
        lambda x: 1 / (1 + np.exp(-x)),
        lambda x: np.exp(-abs(x)),
    ),
}


@pytest.mark.parametrize("name", TAILS)
@pytest.mark.parametrize(
    ("dtype", "far", "rtol"),
    [("f2", 8.5, 0.02), ("f4", 18, 1e-5), ("f4", 80, 1e-5), ("f8", 600, 1e-12)],
)
def test_tails(name, dtype, far, rtol):
    f, first, second = TAILS[name]
    for x in (np.array(-far, dtype), np.array(far, dtype)):
        for found in both_modes(f, x):
            assert_allclose(found, first(float(x)), rtol)
        for found in both_modes(mg.grad(f), x):
            assert_allclose(found, second(float(x)), rtol)


@pytest.mark.parametrize("name", TAILS)
def test_beyond_the_tails_nothing_overflows(name):
    assert [mg.hessian(TAILS[name][0])(x) for x in (-1e4, 1e4)] == [0, 0]


def test_a_small_term_counts_beside_the_largest():
    x = np.float32([0, -30])
    assert_allclose([mg.logsumexp(x), -mg.log_softmax(x)[0]], np.exp(-30), 1e-6)


HOMOGENEOUS = {  # f(c·x) = c^degree·f(x)
    "norm": (la.norm, 1),
    "10-norm": (lambda x: la.norm(x, 10), 1),
    "1.5-norm": (lambda x: la.norm(x, 1.5), 1),
    "negative norm": (lambda x: la.norm(x, -4), 1),
    "Frobenius": (lambda x: la.norm(np.diag(x)), 1),
    "singular vector": (lambda x: la.svd(x[[[0, 1], [2, 0]],])[0][0, 0] ** 2, 0),
    "eigenvector": (lambda x: la.eigh(x[[[0, 1], [1, 2]],])[1][0, 0] ** 2, 0),
    "std": (np.std, 1),
    "hypot": (lambda x: np.hypot(x[0], x[1]), 1),
    "arctan2": (lambda x: np.arctan2(x[0], x[1]), 0),
    "divide": (lambda x: x[0] / x[1], 0),
}


@pytest.mark.parametrize("name", HOMOGENEOUS)
@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e30), ("f8", 1e250), ("f2", 1e3)])
def test_tiny_and_huge_scales(name, dtype, scale):
    f, degree = HOMOGENEOUS[name]
    if dtype == "f2" and "vector" in name:  # LAPACK has no float16
        dtype = "f4"
    usual = [(f(X + h) - f(X - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
    for c in (scale, 1 / scale):
        with np.errstate(over="ignore", divide="ignore"):  # in the value, as in NumPy
            found = np.float64(both_modes(f, (c * X).astype(dtype)))
        tolerance = max(10 * float(np.finfo(dtype).eps), 1e-8)
        assert_allclose(found * c ** (1 - degree), [usual] * 2, tolerance, tolerance)


def test_float16_counts_past_its_own_range():
    n = 2**17
    x = np.resize(np.float16([-0.25, 0.25]), n)
    assert_allclose(mg.grad(lambda x: 1024 * np.mean(x))(x), 1024 / n)
    assert_allclose(mg.grad(lambda x: 1024 * np.nanmean(x))(x), 1024 / n)
    assert_allclose(mg.grad(lambda x: 1024 * np.var(x))(x), x * (2048 / n))
    assert_allclose(mg.grad(lambda x: 1024 * np.std(x))(x), x * (4096 / n))
    assert_allclose(mg.grad(lambda x: 1024 * np.max(abs(x)))(x), x * (4096 / n))
    assert_allclose(mg.grad(la.norm)(x), np.sign(x) / n**0.5, 1e-3)
    assert_allclose(mg.softmax(0 * x), 1 / n)
    assert mg.grad(lambda x: np.cumsum(x).sum())(0 * x[:4096])[0] == 4096


def test_operands_of_a_rule_are_promoted_first():
    base = np.int8([3, 100])  # whose logarithm alone would be a float16
    assert_allclose(mg.grad(lambda y: np.sum(base**y))(np.ones(2)), base * np.log([3, 100]), 1e-14)
    assert mg.grad(lambda x: np.sum(x ** np.uint8([0, 2])))(np.ones(2)).tolist() == [0, 2]
    assert_allclose(mg.grad(np.arctan)(np.float16(300)), 1 / 90001, 0.01)


def test_a_spread_as_small_as_the_means_rounding():
    assert mg.grad(np.std)(np.full(3, 0.1)).tolist() == [0, 0, 0]
    assert_allclose(
        mg.grad(np.std)(1 + 2.0**-52 * np.array([0, 0, 1])), mg.grad(np.std)(np.eye(3)[2])
    )


def function_of(a, f):
    values, vectors = la.eigh((a + a.T) / 2)
    return (vectors * f(values)) @ vectors.T


TURN = la.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
RANK_ONE = np.outer([0.1, 0.7, 0.3], [0.3, 0.9])  # but for rounding
UNDEFINED = {
    "exp at the identity": (lambda a: function_of(a, np.exp)[0, 1], np.eye(2)),
    "log at the identity": (lambda a: function_of(a, np.log)[0, 1], np.eye(2)),
    "log beside another value": (lambda a: function_of(a, np.log)[0, 1], np.diag([1.0, 1, 2])),
    "equal but for rounding": (lambda a: function_of(a, np.exp)[0, 1], TURN * [1, 1, 2] @ TURN.T),
    "the polar factor": (lambda a: (la.svd(a).U @ la.svd(a).Vh)[0, 1], TURN),
    "a vector of the value 0": (lambda a: la.svd(a, False).U[0, 1], RANK_ONE),
    "qr": (lambda a: la.qr(a).Q[0, 1], RANK_ONE),
    "a wide qr": (lambda a: np.sum(la.qr(a).R ** 2), np.array([[1.0, 2, 0], [2, 4, 1]])),
    "pinv that cuts a value off": (lambda a: la.pinv(a, 0.6)[0, 1], np.diag([2.0, 1])),
    "the curvature of eigenvalues": (
        lambda a: mg.grad(lambda a: np.sum((la.eigvalsh(a) - 1) ** 2))(a)[1, 0],
        np.eye(2),
    ),
    "the curvature of a singular det": (
        lambda a: mg.grad(la.det)(a)[0, 0],
        np.sin(np.arange(25.0)).reshape(5, 5),
    ),
    "the curvature of abs": (mg.grad(lambda x: abs(x) ** 2), 0.0),
    "the curvature of a norm": (
        lambda x: mg.grad(lambda x: la.norm(x) ** 2)(x)[0],
        np.zeros(2),
    ),
    "the curvature of std": (lambda x: mg.grad(lambda x: np.std(x) ** 2)(x)[0], np.ones(2)),
    "the curvature of hypot": (mg.grad(lambda x: np.hypot(x, 0) ** 2), 0.0),
}


@pytest.mark.parametrize("name", UNDEFINED)
def test_a_derivative_that_cannot_be_computed_is_nan(name):
    with np.errstate(invalid="ignore", divide="ignore"):
        assert all(np.isnan(found).any() for found in both_modes(*UNDEFINED[name]))


@pytest.mark.parametrize(
    ("f", "x", "order"),
    [
        (lambda a: la.eigh(a).eigenvectors[0, -1] ** 2, TURN * [1, 1, 2] @ TURN.T, 1),
        (lambda a: la.eigvalsh(a)[-1], TURN * [1, 1, 2] @ TURN.T, 2),
        (lambda a: la.svd(a).U[0, 0] ** 2 + la.svd(a).Vh[-1, 0] ** 2, RANK_ONE, 1),
        (lambda a: la.norm(a, 2), TURN * [2, 0, 0], 2),
        (lambda x: la.norm(x, np.inf) ** 2, np.array([0.0, 2.0]), 2),
        (lambda x: np.where(abs(x) < 1, x**2, 2 * abs(x) - 1), 0.0, 2),
    ],
)
def test_what_is_not_used_need_not_have_a_derivative(device, f, x, order):
    assert mg.gradcheck(f, mg.tensor(x), order=order)


def test_a_loss_that_depends_on_how_a_basis_was_completed_gets_nan():
    assert np.isnan(mg.grad(lambda a: la.svd(a).U[1, 2])(X[:, None])).all()


def ones(*shapes):
    return [np.ones(shape) for shape in shapes]


LEAN = {  # each has a wasteful form that takes over 100 MB
    "convolve": (np.convolve, ones(20000, 700)),
    "correlate": (np.correlate, ones(700, 20000)),
    "multi_dot": (lambda *chain: la.multi_dot(chain), ones((4000, 2), (2, 4000), (4000, 2))),
    "vecdot": (np.vecdot, ones((100, 1, 1500), (100, 1500))),
    "matmul": (np.matmul, ones((200, 200), (400, 200, 1))),
    "solve": (la.solve, [np.eye(100), np.ones((1300, 100, 1))]),
    "pinv": (la.pinv, [np.eye(4000, 2)]),
    "wide pinv": (la.pinv, [np.eye(2, 4000)]),
}


@pytest.mark.parametrize("name", LEAN)
def test_an_op_needs_no_more_memory_than_its_job(name):
    f, args = LEAN[name]
    tracemalloc.start()
    mg.grad(lambda args: f(*args).sum())(args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
