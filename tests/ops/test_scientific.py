"""minigrad.numpy, minigrad.scipy and sparse products, beyond their rows in table.py."""

import pickle
import subprocess
import sys

import numpy
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special
import scipy.stats
from numpy import inf, nan
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.numpy as np
import minigrad.numpy.random as npr
import minigrad.scipy.stats.norm as norm
from minigrad.core import Leaf
from minigrad.numpy.linalg import det
from minigrad.scipy import linalg, special, stats

X = numpy.array([0.5, 1.5, -2.0])


def tracked(values=X):
    return mg.tensor(values, requires_grad=True)


def filled(u, x):
    u[1] = x[0] * x[1]
    u[0] += u[1] * x[2]
    return u


@pytest.mark.parametrize(
    "code",
    """np.array([x[0], 2, x[1] ** 2]); np.array([[x[0], 1], (0, x[1])]); np.array(x, ndmin=3)
    np.array([x, 2 * x]); np.asarray([x[0], x[1]], float); np.asarray(x); np.full((2, 3), x)
    np.full(2, x[0]); np.diag([x[0], x[1]]); np.sum([x, x**2], axis=0); np.exp([x[0], 1])
    np.add.reduce([x[0], x[1]]); np.linalg.norm([x[0], x[1]]); np.mean(a=[x[0], x[2]])
    np.dot([[x[0], 1], [2, x[1]]], [1, 2]); np.concatenate([[x[0], 1], [x[1]]]); np.max([x[0], 0])
    np.block([[x[0], 1], [2, x[1]]]); np.select([x > 0], [[x[2], 1, 2]]); np.r_[x, 0, 1:3, x[0]]
    np.r_["0,2", x, x**2]; np.r_[x[0], 0:1:3j]; np.c_[x, [1, 2, 3]]; np.c_[np.outer(x, x), x]
    filled(np.zeros(3), x); filled(np.ones(2), x); filled(np.eye(2), x); filled(np.full(2, 3.0), x)
    filled(np.zeros_like([1.0, 2.0]), x); filled(np.full(2, x[0]), x)""".replace(
        "\n    ", "; "
    ).split("; "),
)
def test_minigrad_numpy_finds_tensors(code):
    def run(x, np=np):
        return eval(code, {"np": np, "x": x, "filled": filled})

    with mg.no_grad():  # another test's tensors may be alive
        assert type(run(X)) is type(run(X, numpy))
    assert_allclose(mg.vjp(run, X)[0], run(X, numpy), 1e-14, strict=True)
    assert mg.gradcheck(run, X)


def test_minigrad_numpy_is_otherwise_numpy():
    assert (np.ndarray, np.pi, np.__version__) == (numpy.ndarray, numpy.pi, numpy.__version__)
    assert npr is np.random is numpy.random
    assert type(np.array([1.0])) is type(np.r_[1, 2]) is numpy.ndarray
    assert pickle.loads(pickle.dumps(np.tanh))(0) == det([[0.0]]) == 0
    assert np.reshape(X, (mg.tensor(3), 1)).shape == (3, 1)
    with pytest.raises(AttributeError, match="no_such"):
        np.no_such  # noqa: B018


def test_zeros_is_a_tensor_only_while_something_is_tracked(monkeypatch):
    monkeypatch.setattr(Leaf, "alive", type(Leaf.alive)())  # without other tests' tensors
    layer = mg.nn.Linear(3, 1)
    mg.grad(lambda x: filled(np.zeros(2), x).sum())(X)
    assert type(np.zeros(2)) is numpy.ndarray
    x = tracked()
    filled(np.zeros(2), x)[1].backward()
    assert x.grad.tolist() == [1.5, 0.5, 0]
    assert type(np.zeros(2, int)) is numpy.ndarray
    del x, layer
    assert type(np.zeros(2)) is numpy.ndarray
    assert mg.vmap(lambda x: filled(np.zeros(2), x))(numpy.array([X])).tolist() == [[-1.5, 0.75]]


def test_array_copies_and_asarray_does_not():
    x = tracked() * 1
    assert np.asarray(x) is x
    np.array(x)[0] = 9
    assert x.tolist() == X.tolist()


def test_scipy_is_loaded_only_when_it_is_used():
    program = (
        "import sys; sys.modules['scipy'] = None\n"
        "import minigrad as mg, minigrad.numpy as np\n"
        "from minigrad.scipy import special, stats\n"
        "print(mg.grad(lambda x: special.logsumexp([x, x]) + stats.norm.logpdf(x))(0.25))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("0.75\n", "")


@pytest.mark.parametrize(
    "code",
    """norm.logpdf(x, 1, s); norm.logcdf(40 * x, scale=s); norm(1, 2).sf(x); t.logpdf(x, df=s + 1)
    t(3, loc=1).pdf(x); t.logpdf(x[1:-2], inf); gamma.logpdf(x[:-2], s); gamma.cdf(x, s)
    gamma.logpdf(x[:-2], 1); beta.logpdf(x, s, 1); beta.cdf(x, 2, s); chi2.logpdf(x[:-2], s)
    poisson.logpmf(x[:-2], s); poisson.cdf(x[:-2], s); poisson.logpmf(x[:-2], 2, loc=1)
    dirichlet.logpdf([0.2, 0.8], [1, 3]); dirichlet([1, 3]).pdf([0, 1]); norm(1, 2).ppf(0.3)
    multivariate_normal.logpdf([1, 2, 3]); multivariate_normal([0, 1], 2).pdf([[1, 2]])
    multivariate_normal.logpdf(0.5, 1, 2); multivariate_normal([0, 0], [1, 2]).entropy()
    rice.logpdf(2, 1); norm.pdf(1)""".replace("\n    ", "; ").split("; "),
)
def test_densities_are_scipys_at_the_edges_too(code):
    values = {"x": numpy.array([-inf, -1, 0, 0.5, 1, 3, inf, nan]), "inf": inf}
    values["s"] = numpy.array([[-1], [0], [0.5], [1], [2]])
    with numpy.errstate(all="ignore"):
        expected = eval(f"stats.{code}", {"stats": scipy.stats, **values})
    assert_allclose(eval(f"stats.{code}", {"stats": stats, **values}), expected, 1e-12, strict=True)


def test_a_point_outside_the_support_adds_no_nan_to_the_gradient():
    x = numpy.array([-1.0, 2.0])
    assert_allclose(
        mg.grad(lambda a: stats.gamma.pdf(x, a).sum())(3.0),
        mg.grad(lambda a: stats.gamma.pdf(2.0, a))(3.0),
    )


def test_slopes_in_the_tails():
    x = numpy.array([-1e6, 0, 50])
    slopes = mg.grad(lambda x: norm.logcdf(x).sum())
    assert_allclose(slopes(x), [1e6, (2 / numpy.pi) ** 0.5, 0])
    assert_allclose(mg.grad(lambda x: slopes(x).sum())(x), [-1, -2 / numpy.pi, 0])
    assert_allclose(mg.grad(scipy.special.expit)(numpy.float32(30)), numpy.exp(-30), 1e-6)
    assert_allclose(mg.grad(scipy.special.betaln)(numpy.float32(1e6), 1), -1e-6, 1e-6)
    assert mg.grad(lambda y: scipy.special.xlogy(0, y))(0.0) == 0


def test_logsumexp_with_weights_of_any_sign():
    a, b = numpy.array([1.0, 2.0, 1000]), numpy.array([1.0, -1.0, 0])
    assert_allclose(
        special.logsumexp(a, b=b, return_sign=True),
        scipy.special.logsumexp(a, b=b, return_sign=True),
    )
    slopes = mg.grad(lambda a: special.logsumexp(a, b=b, return_sign=True)[0])(a)
    assert_allclose(slopes, numpy.array([-1, numpy.e, 0]) / (numpy.e - 1))
    assert_allclose(
        mg.grad(lambda b: special.logsumexp([0, 1], b=b))(numpy.eye(2)[0]), [1, numpy.e]
    )


def test_expm_of_a_large_matrix_with_equal_eigenvalues():
    a, g = -30 * numpy.eye(2), numpy.array([[0, 1e12], [0, 0]])
    assert_allclose(mg.vjp(linalg.expm, a)[1](g), numpy.exp(-30) * g, 1e-11)


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array"])
def test_a_sparse_factor_stays_sparse_and_may_change_afterwards(kind):
    n = 10**5  # 80 GB if it were dense
    matrix = getattr(scipy.sparse, kind)(([2.0], ([0], [n - 1])), (n, n))
    x = tracked(numpy.ones(n))
    y = matrix @ x + 10 * (x @ matrix) + 100 * np.dot(matrix, x)
    matrix.data[:] = 0
    y.sum().backward()
    assert x.grad.numpy()[[0, 1, -1]].tolist() == [20, 0, 202]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: linalg.sqrtm(np.diag(x)), r"scipy\.linalg\.sqrtm.*numpy\(\)"),
        (lambda x: stats.norm.ppf(0.3, loc=x), r"scipy\.stats\.norm\.ppf"),
        (lambda x: stats.rice.logpdf(x, 1), r"scipy\.stats\.rice\.logpdf"),
        (lambda x: stats.norm(x).rvs(), r"scipy\.stats\.norm"),
        (lambda x: stats.multivariate_normal.logpdf(x, x, 1, True), "allow_singular"),
        (lambda x: linalg.solve(np.diag(x), x, assume_a="banded"), "assume_a='banded'"),
        (scipy.special.spence, "spence"),
        (scipy.special.logsumexp, r"minigrad\.scipy"),
        (lambda x: numpy.array([x[0], x[1]]), r"minigrad\.numpy"),
        (lambda x: scipy.special.gammainc(x[0], 2).backward(), "gammainc.*argument 0"),
        (lambda x: scipy.sparse.eye_array(3) * x, "sparse"),
        (lambda x: scipy.sparse.eye_array(3).tocsr().multiply(x), "sparse"),
        (lambda x: scipy.sparse.csr_matrix(numpy.eye(3)) * x, "sparse"),
        (lambda x: x + scipy.sparse.eye_array(3), "sparse"),
        (lambda x: np.insert([1, 2], 0, x), "would lose the gradient"),
    ],
)
def test_what_is_missing_is_named(call, message):
    with pytest.raises((TypeError, NotImplementedError), match=message):
        call(tracked())


def test_piecewise_row_by_row():
    def f(x, piece=numpy.sqrt):
        return numpy.piecewise(x, [x > 0, x < -1], [piece, 7]).sum()

    rows = numpy.array([X, -X])
    assert_allclose(mg.vmap(mg.grad(f))(rows), [mg.grad(f)(row) for row in rows])
    assert mg.gradcheck(lambda x: f(x, numpy.cumsum), X)
    with pytest.raises(TypeError, match="mixes entries"):
        mg.vmap(mg.grad(lambda x: f(x, numpy.cumsum)))(rows)
