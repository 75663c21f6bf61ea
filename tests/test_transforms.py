"""grad, vjp, jvp, jacobian, hessian and hvp against closed forms."""

import math
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg

X = np.array([0.5, -1.0, 2.0])
A = np.array([[1.0, 2.0, 0.0], [-1.0, 0.5, 3.0]])


def cubic(x):
    return np.sum((A @ x) ** 3)


def cubic_hessian(x):
    return A.T @ np.diag(6 * (A @ x)) @ A


def test_derivatives_of_any_order():
    f = np.sin
    for expected in (math.cos(1), -math.sin(1), -math.cos(1), math.sin(1), math.cos(1)):
        f = mg.grad(f)
        assert f(1) == pytest.approx(expected)


def test_nested_calls_keep_their_variables_apart():
    assert mg.grad(lambda x: x * mg.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert mg.grad(lambda x: x * mg.grad(lambda y: x + y)(x))(1.0) == 1
    assert mg.grad(lambda x: x * mg.grad(lambda y: x * y)(1.0))(3.0) == 6
    assert mg.grad(lambda x: mg.value_and_grad(lambda y: x)(1.0)[0])(3.0) == 1
    assert mg.jvp(lambda x: x * mg.jvp(lambda y: x * y, 1.0, 1.0)[1], 3.0, 1.0)[1] == 6


def test_one_tensor_passed_twice_gets_two_gradients():
    x = mg.tensor(2.0, requires_grad=True)
    first, second = mg.grad(lambda a, b: a * b * b, (0, 1))(x, x)
    assert (first.item(), second.item()) == (4, 8)
    assert x.grad is None


def test_arrays_give_arrays_and_tensors_give_tensors(device):
    x = mg.tensor(X, np.float32)
    f = mg.value_and_grad(lambda x: np.sum(x * x))
    assert type(f(x.data)[1]) is type(x.data)
    value, gradient = f(x)
    assert (gradient.dtype, gradient.device) == (np.float32, device)
    assert not value.requires_grad and not gradient.requires_grad
    assert not mg.jvp(np.sin, x, x)[1].requires_grad
    x.requires_grad = True
    f(x)[1].sum().backward()
    assert_array_equal(x.grad.numpy(), 2)


def test_a_gradient_penalty_reaches_the_parameters():
    w = mg.tensor(X, requires_grad=True)
    for slope in (
        mg.grad(lambda x: x @ w)(mg.tensor(X)),
        mg.grad(lambda x, w: x @ w)(X, w),
        mg.grad(lambda x: x @ w)(X),
    ):
        assert_allclose(mg.gradients(np.sum(slope**2), [w])[0].numpy(), 2 * X)
    with mg.no_grad():
        assert isinstance(mg.grad(lambda x: x @ w)(X), np.ndarray)


def test_an_enclosing_graph_survives():
    w = mg.tensor(2.0, requires_grad=True)
    h = w * w
    assert mg.grad(lambda x: x * h)(1.0) == 4
    h.backward()
    assert w.grad.item() == 4


def test_transforms_work_under_no_grad():
    x = mg.tensor(X, requires_grad=True)
    with mg.no_grad():
        hessian = mg.hessian(cubic)(x)
        assert_allclose(mg.jvp(np.exp, X, X)[1], X * np.exp(X))
    assert not hessian.requires_grad
    assert_allclose(hessian.numpy(), cubic_hessian(X))


def test_trees_keep_their_form():
    Pair = namedtuple("Pair", "w b")
    params = {"layers": [Pair(X, 2)], "unused": (np.ones((2, 2), np.float32), None)}
    found = mg.grad(lambda p: np.sum(p.pop("layers")[0].w) * 3)(params)
    assert list(found) == ["layers", "unused"] and "layers" in params
    assert_array_equal(found["layers"][0].w, [3, 3, 3])
    assert found["layers"][0].b == 0
    assert_array_equal(found["unused"][0], np.zeros((2, 2), np.float32), strict=True)
    assert found["unused"][1] is None


def test_auxiliary_outputs():
    def f(x, scale=1):
        return scale * np.sum(x * x), {"twice": 2 * x, "note": "text"}

    (value, aux), gradient = mg.value_and_grad(f, has_aux=True)(X, scale=2)
    assert value == 10.5 and aux["note"] == "text"
    assert_array_equal(gradient, 4 * X)
    for transform in (mg.grad, mg.jacobian, mg.hessian):
        assert_array_equal(transform(f, has_aux=True)(X)[1]["twice"], 2 * X, strict=True)
    assert mg.vjp(f, X, has_aux=True)[2]["note"] == mg.jvp(f, X, X, has_aux=True)[2]["note"]
    through_aux = mg.grad(lambda x: mg.grad(f, has_aux=True)(x)[1]["twice"].sum())
    assert_array_equal(through_aux(X), [2, 2, 2])


def test_jacobian_hessian_and_their_products():
    jacobian = (1 - np.tanh(A @ X) ** 2)[:, None] * A
    u, v = np.array([1.0, -2.0]), np.array([0.3, 0.1, -1.0])

    def f(x):
        return np.tanh(A @ x)

    assert_allclose(mg.jacobian(f)(X), jacobian)
    assert_allclose(mg.vjp(f, X)[1](u), u @ jacobian)
    assert_allclose(mg.jvp(f, X, v)[1], jacobian @ v)
    assert_allclose(mg.hessian(cubic)(X), cubic_hessian(X))
    assert_allclose(mg.hvp(cubic, X, v), cubic_hessian(X) @ v)
    assert_allclose(mg.jvp(mg.grad(cubic), X, v)[1], cubic_hessian(X) @ v)
    assert_allclose(mg.jacobian(lambda v: mg.hvp(cubic, X, v))(v), cubic_hessian(X))
    assert_allclose(mg.jacobian(lambda v: mg.jvp(f, X, v)[1])(v), jacobian)
    assert mg.gradcheck(mg.hessian(lambda x: np.sum(f(x))), X)


def test_jacobian_of_trees_and_of_empty_arrays():
    blocks = mg.jacobian(lambda p: (p["a"] * p["b"], p["a"][:0]))({"a": X, "b": 2.0})
    assert_array_equal(blocks[0]["a"], 2 * np.eye(3))
    assert_array_equal(blocks[0]["b"], X)
    assert blocks[1]["a"].shape == (0, 3)
    assert mg.hessian(lambda a, b: a * a * b, (0, 1))(2.0, 3.0) == ((6, 4), (4, 0))


def test_an_infinite_slope_stays_in_its_own_entry_of_the_jacobian():
    assert_array_equal(mg.jacobian(np.sqrt)(np.array([0.0, 4.0])), [[np.inf, 0], [0, 0.25]])


def test_a_pullback_can_be_reused_whatever_the_caller_overwrites():
    x, u = X.copy(), np.ones(3)
    y, pullback = mg.vjp(lambda x: (np.exp(x), x, x), x)
    x[:] = y[0][:] = 0
    for _ in range(2):
        assert_allclose(pullback((u, u, u)), np.exp(X) + 2)
    assert_array_equal(u, 1)


def test_python_control_flow_and_constant_results():
    ramp = mg.grad(lambda x: x * x if x > 0 else 0)
    assert (ramp(3), ramp(-3)) == (6, 0)
    assert mg.jvp(lambda x: 1.0, X, X)[1] == 0
    assert_array_equal(mg.jacobian(np.floor)(X), np.zeros((3, 3)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.grad(np.sin)(X), ValueError, "use jacobian"),
        (lambda: mg.grad(lambda x: (x, x))(1.0), TypeError, "has_aux=True"),
        (lambda: mg.grad(np.sin, has_aux=True)(1.0), TypeError, "must return a pair"),
        (lambda: mg.grad(lambda x: None)(1.0), TypeError, "returned None"),
        (lambda: mg.grad(np.sin, 1)(1.0), TypeError, "1 positional"),
        (lambda: mg.grad(np.sin, (0, -1))(1.0), ValueError, "twice"),
        (lambda: mg.grad(np.sin)("1"), TypeError, "not str"),
        (lambda: mg.grad(np.sum)(X * 1j), TypeError, "real and imaginary parts"),
        (lambda: mg.grad(math.exp)(1.0), TypeError, "np.exp, not math.exp"),
        (lambda: mg.jvp(np.sin, X, X[:2]), ValueError, r"must have shape \(3,\)"),
        (lambda: mg.jvp(lambda p: p["a"], {"a": X}, {"b": X}), ValueError, "keys"),
        (lambda: mg.jvp(sum, [X, X], [X]), ValueError, "2 items"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
