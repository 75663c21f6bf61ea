"""Complex values between a real input and a real result. table.py has the rows of each op."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn
from minigrad.core import IMPLEMENTATIONS
from minigrad.guards.arguments import ADMITTED
from minigrad.ops import no_rules
from minigrad.scipy import stats
from tests.ops.table import ROWS, complex_of
from tests.ops.test_table import Case

X = np.array([0.3, -0.8, 1.4, 0.5])


def test_every_function_that_takes_complex_values_has_a_row_that_checks_it():
    checked = {row.function for name, row in ROWS.items() if "-complex" in name or "fft" in name}
    no_gradient = no_rules.WITHOUT_GRADIENT | {np.zeros_like, np.ones_like, np.empty_like}
    unchecked = (ADMITTED & IMPLEMENTATIONS.keys()) - checked - no_gradient
    assert [function.__name__ for function in unchecked] == ["move"]  # the GPU's rows do that


def is_for_reals(name):
    row = ROWS[name]
    # The first two are made of ops that take them, and SciPy refuses the third itself.
    composed = (mg.replace, np.subtract.outer, scipy.special.gammasgn)
    return row.function not in {*ADMITTED, *composed} and not name.startswith("scipy.")


@pytest.mark.parametrize("name", list(filter(is_for_reals, ROWS)))
@settings(max_examples=1)
@given(data=st.data())
def test_every_other_function_refuses_them(name, data):
    case = Case(name, data)
    with pytest.raises(TypeError, match=r"complex|imaginary"):
        case([complex_of(mg.tensor(x, requires_grad=True)) for x in case.xs])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.vdot(1j * X, x),
        lambda x: np.vdot([1j, 2, 3, 4], x),
        lambda x: np.average(x, weights=1j * X),
        lambda x: scipy.special.erf(1j * x),
        lambda x: nn.huber_loss(1j * x, X),
        lambda x: nn.LayerNorm(4)(1j * x[None]),
        lambda x: nn.standardize(1j * x, (0,), 1e-5),
        lambda x: x * nn.Linear(4, 4)(1j * X),
        lambda x: (1j * x).astype(float),
    ],
)
def test_a_complex_constant_a_layer_and_scipy_are_refused_too(f):
    with pytest.raises(TypeError, match=r"complex|imaginary"):
        mg.grad(lambda x: np.sum(abs(f(x))))(X)


def test_leaves_and_losses_stay_real():
    x = mg.tensor(X, requires_grad=True)
    for call in (
        lambda: mg.tensor(1j * X, requires_grad=True),
        lambda: mg.grad(abs)(1j),
        lambda: mg.grad(abs)(1j * x[0]),
        lambda: mg.gradients(abs(z := 1j * x).sum(), z),
        lambda: mg.jvp(np.sin, X, 1j * X),
    ):
        with pytest.raises(TypeError, match="real and imaginary parts"):
            call()
    for call in ((1j * x).sum().backward, lambda: mg.jacobian(np.fft.fft)(X)):
        with pytest.raises(TypeError, match="only a real result"):
            call()


def test_an_impedance_has_its_closed_form_slope():
    gain = mg.grad(lambda c: abs(1 / (1 + 1j * c)))
    assert_allclose([gain(1.0), mg.grad(gain)(1.0)], [-(2**-1.5), 2**-2.5])
    assert_allclose(mg.grad(lambda c: np.angle(1 + 1j * c, deg=True))(1.0), 90 / np.pi)


@pytest.mark.parametrize(
    "f", [lambda x: x ** (1 + 2j), lambda x: (1 - 2j) ** x, lambda x: (-2) ** (x + 1j)]
)
def test_powers_with_complex_numbers(f):
    assert mg.gradcheck(lambda x: f(x).imag, abs(X))


def test_abs_and_angle_are_flat_at_the_origin():
    assert mg.grad(lambda x: abs(1j * x) + np.angle(1j * x))(0.0) == 0


def test_a_users_primitive_may_give_a_complex_result():
    spin = mg.primitive(lambda t: np.exp(1j * t))
    spin.vjp(lambda g, out, t: g * 1j * out)
    assert mg.gradcheck(lambda t: (spin(t) * (2 + 1j)).imag, X)


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit, mg.checkpoint])
def test_a_complex_buffer_is_filled_and_passed_on(wrap):
    step = wrap(lambda z, x: z * np.exp(1j * x))

    def f(x):
        z = np.zeros(4, complex, like=x)
        z[1:] = x[1:]
        z += 1j
        z[0] *= x[0]
        return np.sum(step(z, x).imag ** 2)

    assert mg.gradcheck(f, X, order=1)


def test_a_write_that_would_lose_a_part_is_refused():
    x = mg.tensor(X, requires_grad=True)
    with pytest.raises(TypeError, match="dtype=complex"):
        np.zeros_like(x)[...] = 1j * x
    with pytest.raises(TypeError, match="no tracked write"):
        (1j * x).real[...] = x


def test_an_ignored_nan_stays_out_and_a_used_zero_slope_keeps_its_curvature():
    def guarded(x):
        return np.sum(np.where(x > 0, np.exp(1j * np.sqrt(x)), 0).real)

    def picked(x):  # only the imaginary part of entry 1 of the transform depends on x[1]
        return np.where([0, 1, 0, 0], np.fft.fft(x**2).imag, 0).sum() * np.where(x[0] < 9, 1, x[0])

    with np.errstate(invalid="ignore"):
        assert mg.grad(guarded)(X)[1] == 0
    assert_allclose(mg.hessian(picked)(np.zeros(4)), np.diag([0, -2, 0, 2]), atol=1e-12)


def test_nanvar_and_nanstd_skip_the_holes():
    x = np.array([[1.0, np.nan, 4.0, 2.0], [np.nan, 3.0, np.nan, 7.0]])
    for skipping, whole in [(np.nanvar, np.var), (np.nanstd, np.std)]:
        value, slope = mg.value_and_grad(lambda x, f=skipping: f(x, 1, ddof=1).sum())(x)
        assert_allclose(value, skipping(x, 1, ddof=1).sum())
        for row, found in zip(x, slope, strict=True):
            known = ~np.isnan(row)
            assert_allclose(found[known], mg.grad(lambda v, f=whole: f(v, ddof=1))(row[known]))
            assert not found[~known].any()


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit])
def test_array_like_makes_a_tensor_that_can_be_written(wrap):
    def f(k):
        given = np.array([1.0, 2.0])
        u, v = np.array(given, like=k), np.array([k, 2 * k], like=k, ndmin=2)
        u[0] += k
        assert given[0] == 1 and v.shape == (1, 2)
        return u.sum() + v.sum()

    assert wrap(mg.grad(f))(1.0) == 4


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit])
@pytest.mark.parametrize(
    "product", [np.multiply, np.dot, np.matmul, lambda a, b: a * b, lambda a, b: b * a]
)
@pytest.mark.filterwarnings("ignore:jit calls")
def test_a_series_counts_as_its_values(product, wrap):
    column = pytest.importorskip("pandas").Series([1.0, 2.0], index=[1, 0])
    assert list(wrap(mg.grad(lambda w: np.sum(product(w, column))))(np.ones(2))) == [1, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_replayed_and_batched_gradient_on_either_device(device, dtype):
    def f(phase):
        spectrum = np.fft.fft(np.exp(1j * phase))[[0, 1, 1]]
        return np.sum(abs(spectrum) ** 2) + np.sum(spectrum.imag * np.angle(spectrum))

    slopes = mg.jit(mg.vmap(mg.grad(f)))
    for rows in (np.stack([X, X**2]), np.stack([X / 3, -X])):
        expected = [[(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(4)] for x in rows]
        found = mg.Tensor(mg.raw(slopes(mg.tensor(rows, dtype))))
        assert (found.dtype, found.device) == (dtype, device)
        assert_allclose(found.numpy(), expected, rtol=1e-4, atol=1e-4)
    assert slopes.replays == 2


@pytest.mark.parametrize("function", [nn.mse_loss, nn.l1_loss, stats.norm.logpdf, stats.expon.cdf])
def test_losses_and_densities_refuse_a_plain_complex_array(function):
    x, measured = mg.tensor(X, requires_grad=True), X + 1j
    for arguments in [(x, measured), (measured, x)]:
        with pytest.raises(TypeError, match="imaginary part"):
            function(*arguments)


def test_complex_reads_a_value_but_never_drops_a_gradient():
    z = mg.tensor(2.0, requires_grad=True) * (1 + 3j)
    assert (complex(z.detach()), complex(mg.tensor(2.0))) == (2 + 6j, 2)
    with pytest.raises(TypeError, match="gradient"):
        complex(z)


def test_the_sizes_of_a_transform_may_be_an_array():
    image = np.outer(X, X)
    found = np.fft.fft2(mg.tensor(image), 2 * np.array(image.shape))
    assert_allclose(found.numpy(), np.fft.fft2(image, (8, 8)))
