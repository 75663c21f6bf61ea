"""A gradient is never lost or false in silence: the program gives the right one, or an error."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats
from scipy.spatial.distance import cdist

import minigrad as mg
from minigrad import nn

X = np.array([1.0, 2.0])


def leaf(values=X):
    return mg.tensor(values, requires_grad=True)


class TestConversions:
    @pytest.mark.parametrize("convert", [float, math.exp, complex, np.float64])
    def test_are_errors_while_the_graph_is_live(self, convert):
        for x in (leaf(1.0), leaf()[0], leaf().sum()):
            with pytest.raises(TypeError, match=r"\.item\(\)|\.numpy\(\)"):
                convert(x)

    def test_work_once_nothing_can_be_lost(self):
        x = leaf()
        loss = np.sum(x * x)
        assert (f"{loss:.1f}", str(loss)) == ("5.0", "tensor(5., requires_grad=True)")
        with mg.no_grad():
            assert float(loss) == 5
        loss.backward()
        assert (float(loss), float(loss / 2), np.mean([loss, loss])) == (5, 2.5, 5)
        assert float(np.sum(x.grad**2)) == 20

    @pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
    def test_a_copy_of_an_argument_stays_in_the_graph(self, duplicate):
        assert_allclose(mg.grad(lambda p: np.prod(duplicate(p)["x"]))({"x": X})["x"], [2, 1])
        assert_allclose(mg.grad(lambda x: np.prod(duplicate(x)))(X), [2, 1])

    @pytest.mark.parametrize("odd", [np.ma.array(X, mask=[0, 1]), np.ones((2, 2)).view(np.matrix)])
    def test_arrays_with_another_arithmetic_are_refused(self, odd):
        for use in (mg.tensor, mg.grad(np.sum), lambda odd: leaf() * odd, lambda odd: leaf() @ odd):
            with pytest.raises(TypeError, match=type(odd).__name__):
                use(odd)


class TestMissingCreateGraph:
    @pytest.mark.parametrize(
        "slope", [lambda y, x: mg.gradients(y, x)[0], lambda y, x: y.backward() or x.grad]
    )
    def test_is_an_error_when_the_gradient_is_differentiated(self, slope):
        x = leaf()
        g = slope(np.sum(x**3), x)
        penalty = np.sum(g[:2] ** 2)
        for use in (
            penalty.backward,
            (penalty + x.sum()).backward,
            lambda: mg.gradients(penalty, x),
        ):
            with pytest.raises(RuntimeError, match="create_graph"):
                use()
        assert not penalty.requires_grad
        assert mg.gradients(np.sum(g.detach() * x), x)[0].tolist() == [3, 12]

    def test_inside_a_transform(self):
        with pytest.raises(RuntimeError, match="create_graph"):
            mg.grad(lambda x: mg.gradients(x**3, x)[0])(1.0)

    def test_is_harmless_where_nothing_asks_for_that_derivative(self):
        x = leaf()
        for _ in range(2):
            x = x - 0.25 * mg.gradients(np.sum(x**2), x)[0]
        assert x.tolist() == [0.25, 0.5]
        (g,) = mg.gradients(np.sum(x**2), x)
        assert mg.grad(lambda v: v @ g)(X).tolist() == [0.5, 1]


def test_a_transform_of_an_array_stays_in_an_enclosing_graph():
    w = leaf(3.0)
    curvature = mg.grad(mg.grad(lambda t: np.sin(w * t)))(0.5)
    curvature.backward()
    assert w.grad.item() == pytest.approx(-6 * math.sin(1.5) - 4.5 * math.cos(1.5))


def test_a_transform_in_another_thread_stays_in_the_graph():
    with ThreadPoolExecutor(1) as pool:
        outer = mg.grad(lambda x: pool.submit(mg.grad(lambda y: x**3 * y), 1.0).result())
        assert outer(2.0) == 12


def test_a_zero_that_meets_an_infinite_slope_is_not_an_ignored_entry(device):
    with np.errstate(all="ignore"):
        slope = mg.grad(lambda x: np.cos(np.sqrt(x))[0])(mg.tensor([0.0, 0.0])).numpy()
    assert np.isnan(slope[0]) and slope[1] == 0


@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 2), lambda: nn.LayerNorm(2)])
def test_a_dropped_row_of_nan_passes_through_a_fused_layer(device, make):
    layer, rows = make(), mg.tensor([[np.nan, 1], [2, 5]], np.float32)
    found, expected = (
        mg.gradients(np.sum(y**3), layer.parameters()) for y in (layer(rows)[1], layer(rows[1:]))
    )
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-4)


class TestChangesBehindTheGraph:
    @pytest.mark.parametrize("memory", [lambda x: x.data, lambda x: x.detach()[:1].data])
    def test_a_change_after_the_forward_pass_is_an_error(self, device, memory):
        x = leaf()
        h = np.exp(x)
        for changed, loss in ((x, np.sum(x * x)), (h, h.sum())):
            memory(changed)[0] = 5
            with pytest.raises(RuntimeError, match="changed in place"):
                loss.backward()

    def test_memory_that_was_taken_earlier_gives_the_right_gradient(self, device):
        x = leaf()
        memory = x.data
        loss = np.sum(x[:] * x)
        memory[0] = 5
        loss.backward()
        assert x.grad.tolist() == [2, 4]

    def test_so_does_memory_that_was_assigned(self):
        x, memory = leaf(), X.copy()
        x.data = memory
        loss = np.sum(x * x)
        memory += 1
        loss.backward()
        assert x.grad.tolist() == [2, 4]

    def test_reading_and_updating_between_steps_are_harmless(self):
        x = leaf()
        for _ in range(2):
            x.grad = None
            loss = np.sum(x * x)
            assert x.data[1] > 0
            loss.backward()
            x.data -= 0.25 * x.grad.data
        assert x.tolist() == [0.25, 0.5]

    def test_numpy_gives_a_copy_and_asarray_a_read_only_view(self):
        constant = mg.tensor(X)
        constant.numpy()[0] = np.array(constant)[0] = 5
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(constant)[0] = 5
        assert constant.tolist() == [1, 2]

    def test_a_custom_rule_cannot_spoil_another_rules_gradient(self, device):
        double = mg.primitive(lambda a: 2 * a)

        @double.vjp
        def in_place(g, out, a):
            g *= 2
            return g

        def f(x):
            return np.sum((x + double(x)) ** 2)

        if device == "cpu":
            with pytest.raises(ValueError, match="in_place writes into an argument"):
                mg.grad(f)(X)
        else:  # CuPy has no read-only arrays, so the rule gets copies
            assert mg.grad(f)(mg.tensor(X)).tolist() == [18, 36]

    def test_a_custom_op_cannot_change_its_input(self):
        with pytest.raises(ValueError, match="writes into an argument"):
            mg.primitive(lambda a: np.negative(a, out=a))(leaf())


def test_ops_and_transforms_can_be_pickled():
    for f in (mg.relu, mg.grad(np.prod), mg.value_and_grad(np.prod), mg.checkpoint(np.sin)):
        np.testing.assert_equal(pickle.loads(pickle.dumps(f))(X), f(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: 1 + X.dot(w), r"^`X\.dot\(w\)` .* X @ w"),
        (lambda w: eval("X.dot(w)"), "^this call .* X @ w"),
        (lambda w: np.array([w, w]), r"^`np\.array\(\[w, w\]\)` .* np\.stack"),
        (
            lambda w: cdist(w[None], X[None]),
            r"^scipy\.spatial\.distance\.cdist .* np\.linalg\.norm",
        ),
        (lambda w: integrate.solve_ivp(lambda t, y: w * y, (0, 1), X), r"\.solve_ivp .*no_grad"),
        (lambda w: integrate.quad(lambda t: w[0] * t, 0, 1), r"^scipy\.integrate\.quad .*no_grad"),
        (lambda w: optimize.least_squares(lambda y: y - w, X), r"\.least_squares .*no_grad"),
        (lambda w: stats.norm.logpdf(w), r"^scipy\.stats\..*logpdf .* minigrad\.scipy"),
    ],
)
def test_a_conversion_names_the_call_and_its_way_out(call, message):
    with pytest.raises(TypeError, match=message):
        call(leaf())
