"""The everyday families of minigrad.scipy.stats, and the scaled Bessel functions far out."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy import inf, nan
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.scipy import stats

CONTINUOUS = ["cauchy", "halfcauchy", "halfnorm", "expon", "laplace", "uniform", "lognorm"]
CUMULATIVE = ["cdf", "sf", "logcdf", "logsf"]
DENSITIES = [(name, method) for name in CONTINUOUS for method in ["logpdf", "pdf", *CUMULATIVE]]
MASSES = [(n, method) for n in ("binom", "bernoulli") for method in ["logpmf", "pmf", *CUMULATIVE]]


def agrees_with_scipy(name, method, *args, **kwargs):
    with np.errstate(all="ignore"):
        expected = getattr(getattr(scipy.stats, name), method)(*args, **kwargs)
        invalid = np.isnan(getattr(scipy.stats, name).cdf(*args, **kwargs))
    if method == "logcdf":  # SciPy's discrete ones give 0 above the support, even then
        expected = np.where(invalid, nan, expected)[()]
    ours = getattr(stats, name)
    frozen = getattr(ours(*args[1:], **kwargs), method)
    for found in getattr(ours, method)(*args, **kwargs), frozen(args[0]):
        assert type(found) is type(expected)
        assert_allclose(found, expected, 1e-11, 1e-15, strict=True)


def has_right_slopes(f, *args):
    """By finite differences, and the same when batched and replayed."""
    assert mg.gradcheck(f, *args)
    slopes = mg.grad(lambda *args: f(*args).sum(), argnums=tuple(range(len(args))))
    replayed = mg.jit(mg.vmap(slopes), strict=True)
    for factor in (1.0, 0.9, 1.1):
        rows = [np.array([a * factor, a]) for a in args]
        for found, expected in zip(replayed(*rows), slopes(*(r[0] for r in rows)), strict=True):
            assert_allclose(mg.raw(found)[0], expected, 1e-12)
    assert replayed.replays


@pytest.mark.parametrize(("name", "method"), DENSITIES)
def test_densities(name, method):
    x = np.array([-inf, -3, 0, 0.1, 0.5, 1, 2, 7, inf, nan])
    shapes = [np.array([-1, 0.7, nan])[:, None, None]] * (name == "lognorm")
    agrees_with_scipy(name, method, x, *shapes, scale=np.array([[-1], [0], [1], [2], [nan]]))
    shapes = [0.7] * len(shapes)
    agrees_with_scipy(name, method, 0.4, *shapes, -0.1, 3)
    f = getattr(getattr(stats, name), method)
    has_right_slopes(f, np.array([0.4, 1.1, 2.0]), *shapes, 0.2, 2.5)


@pytest.mark.parametrize(("name", "method"), MASSES)
def test_masses(name, method):
    k, p = np.array([-2, 0, 0.5, 1, 2, 5, 6, nan]), np.array([[-1], [0], [0.3], [1], [2], [nan]])
    trials = [np.array([-1, 0, 2.5, 5])[:, None, None]] * (name == "binom")
    agrees_with_scipy(name, method, k, *trials, p)
    trials = [5] * len(trials)
    agrees_with_scipy(name, method, 2, *trials, 0.3, loc=1)
    f, k = getattr(getattr(stats, name), method), np.array([0, 2, 4] if trials else [0, 0, 0])
    has_right_slopes(lambda p: f(k, *trials, p), np.array([0.1, 0.5, 0.8]))


@pytest.mark.parametrize(
    ("f", "x", "value", "slope"),
    [
        (stats.cauchy.logpdf, 1e200, -np.log(np.pi) - 400 * np.log(10), -2e-200),
        (stats.cauchy.logcdf, -1e100, -np.log(np.pi * 1e100), 1e-100),
        (stats.cauchy.logcdf, 1e100, -1e-100 / np.pi, 1e-200 / np.pi),
        (stats.halfcauchy.sf, 1e100, 2e-100 / np.pi, -2e-200 / np.pi),
        (stats.halfnorm.logsf, 1e8, -5e15, -1e8),
        (stats.halfnorm.logsf, 1e-30, -1e-30 * (2 / np.pi) ** 0.5, -((2 / np.pi) ** 0.5)),
        (stats.expon.logsf, 1e4, -1e4, -1),
        (stats.expon.logcdf, 1e-30, np.log(1e-30), 1e30),
        (stats.expon.logcdf, 100.0, -np.exp(-100), np.exp(-100)),
        (stats.laplace.logcdf, -1e4, -1e4 - np.log(2), 1),
        (stats.laplace.logsf, -100.0, -np.exp(-100) / 2, -np.exp(-100) / 2),
        (stats.laplace.cdf, 0.0, 0.5, 0.5),
        (stats.lognorm(1e-8).logsf, np.e, -5e15, -1e16 / np.e),
        (lambda p: stats.binom.logcdf(1, 3, p), 1e-30, -3e-60, -6e-30),
        (lambda p: stats.binom.logcdf(0, 500, p), 0.5, -500 * np.log(2), -1000),
        (lambda p: stats.bernoulli.logpmf(0, p), 1e-30, -1e-30, -1),
        (lambda p: stats.bernoulli.logpmf(1, p), 1.0, 0, 1),
        (lambda p: stats.bernoulli.pmf(1, p), 0.0, 0, 1),
    ],
)
def test_tails_against_closed_forms(f, x, value, slope):
    assert_allclose(mg.value_and_grad(f)(x), (value, slope), 1e-11)


@pytest.mark.parametrize("method", ["pdf", "cdf", "sf"])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_points_outside_the_support_add_nothing_to_a_gradient(name, method):
    f, shapes = getattr(getattr(stats, name), method), [0.7] * (name == "lognorm")
    outside = [-inf, inf] if name in ("cauchy", "laplace") else [-inf, -1, inf]
    slopes = mg.grad(lambda parameters, x: f(x, *parameters).sum())
    parameters = [*shapes, 0.1, 2.0]
    assert_allclose(slopes(parameters, [0.5, *outside]), slopes(parameters, [0.5]))


@pytest.mark.parametrize("v", [0, 1, 2, 2.5])
def test_slopes_of_scaled_bessel_functions(v):
    def ive(x):
        return scipy.special.ive(v, x)

    f = {0: scipy.special.i0e, 1: scipy.special.i1e}.get(v, ive)
    slopes = mg.grad(lambda x: f(x).sum())
    x = 200 * (1 + v * v) * np.array([0.01, 0.999, 1.001, 10, -0.999, -1.001])
    recurrence = (scipy.special.ive(v - 1, x) + scipy.special.ive(v + 1, x)) / 2
    assert_allclose(slopes(x), recurrence - np.sign(x) * ive(x), 1e-9)
    has_right_slopes(f, x[:4])
    x = np.array([1e12, 1e100, inf])  # where f is 1/√(2πx)
    assert_allclose(slopes(x), -0.5 * x**-1.5 / np.sqrt(2 * np.pi), 1e-10)
    curvatures = mg.grad(lambda x: slopes(x).sum())(x[:2])
    assert_allclose(curvatures, 0.75 * x[:2] ** -2.5 / np.sqrt(2 * np.pi), 1e-10)
