"""Writes mean what they do in NumPy: its value, and the gradient of finite differences."""

import operator
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.functional.trees import leaves

X = np.array([[0.3, -0.7, 1.1], [0.9, 0.2, -0.4]])


def assert_like_numpy(f, x=X, order=2):
    value, slope = mg.value_and_grad(f)(x)
    assert_allclose(value, f(x.copy()), rtol=1e-12, atol=1e-12)
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    differences = [(f(x + h) - f(x - h)) / 2e-6 for h in steps]
    assert_allclose(slope.ravel(), differences, rtol=1e-5, atol=1e-6 * max(1, abs(value)))
    assert mg.gradcheck(f, x, order=order)


# A program is a list of (instruction, i, j). The numbers pick among the arrays made so far.
NEW = {
    "same": lambda a: a,
    "transpose": lambda a: a.T,
    "flip": lambda a: a[::-1],
    "tail": lambda a: a[..., -2:],
    "first": lambda a: a[0] if a.ndim > 1 else a[:1],
    "column": lambda a: a[None].swapaxes(0, -1)[..., 0],
    "reshape": lambda a: a.reshape(-1),
    "ravel": lambda a: a.ravel(),
    "picked": lambda a: a[[0, -1]],
    "copy": lambda a: a.copy(),
    "sine": np.sin,
    "zeros": np.zeros_like,
    "ones": lambda a: np.ones(a.shape, like=a),
}


def fitted(b, a):
    """`b` if it fits into `a`, so that the two may overlap, and otherwise a number made of it."""
    return b if b.shape == a.shape[a.ndim - b.ndim :] else np.sin(b).sum()


WRITES = {
    "+=": lambda a, b: operator.iadd(a, fitted(b, a)),
    "*=": lambda a, b: operator.imul(a, np.cos(fitted(b, a))),
    "-= constant": lambda a, b: operator.isub(a, 0.5),
    "all": lambda a, b: operator.setitem(a, ..., fitted(b, a)),
    "entry": lambda a, b: operator.setitem(a, (0,) * a.ndim, b[(-1,) * b.ndim] ** 2),
    "constant": lambda a, b: operator.setitem(a, -1, 0.25),
    "shift": lambda a, b: operator.setitem(a, np.s_[1:], a[:-1]),
    "repeated": lambda a, b: operator.setitem(a, [0, 0], a[[-1, 0]] * b.sum()),
    "mask": lambda a, b: operator.setitem(a, np.arange(len(a)) % 2 == 0, b.mean()),
    "add.at": lambda a, b: np.add.at(a, [0, -1, 0], np.sin(b).sum()),
    "out": lambda a, b: np.multiply(np.sin(a), fitted(b, a), out=a),
}
NUMBER = st.integers(0, 20)
PROGRAMS = st.lists(st.tuples(st.sampled_from([*NEW, *WRITES]), NUMBER, NUMBER), max_size=12)


def as_function(program):
    def run(x):
        arrays = [x * 1, np.exp(x)]
        for name, i, j in program:
            a, b = arrays[-1 - i % len(arrays)], arrays[j % len(arrays)]
            if name in NEW:
                arrays.append(NEW[name](a))
            else:
                WRITES[name](a, b)
        return sum(np.sum(np.sin(a) * np.arange(1.0, a.size + 1).reshape(a.shape)) for a in arrays)

    return run


@settings(max_examples=150)
@given(PROGRAMS)
def test_random_programs_of_views_writes_and_reads(program):
    assert_like_numpy(as_function(program))


@settings(max_examples=100)
@given(PROGRAMS, st.booleans())
def test_random_programs_replayed_on_other_values(program, differentiated):
    f = mg.value_and_grad(as_function(program)) if differentiated else as_function(program)
    fast = mg.jit(f)
    for x in (X, np.cos(X)):
        for found, expected in zip(leaves(fast(x)), leaves(f(x)), strict=True):
            assert_allclose(found, expected, rtol=1e-10, atol=1e-12)
    assert fast.replays == 2, fast.obstacle


def normalised_rows(x):
    h = np.exp(x)
    for row in h:
        row /= row.sum()
    return h[0, 0] * h[1, 2]


def leapfrog(x):
    position, velocity = x  # writes into the argument itself
    for _ in range(3):
        velocity -= 0.3 * np.sin(position)
        position += 0.3 * velocity
    return np.sum(x**2)


def diagonal(x):
    square = x.T @ x
    np.fill_diagonal(square, x[0] ** 2)
    np.fill_diagonal(square[1:], 2.0)
    return np.sum(square**2)


def with_out(x):
    total = np.empty_like(x[0])
    np.sum(x**2, axis=0, out=total)
    np.clip(total, 0.6, None, out=total)
    np.copyto(total, x[1], where=np.array([True, False, False]))
    np.subtract.at(total, [1, 1], x[0, :2])
    return np.prod(total)


def swapped(x):
    h = np.sin(x[0])
    h[0], h[1] = h[1], h[0]
    return h @ x[1]


def scalars_are_replaced(x):
    total = kept = x.sum()
    product = also_kept = x[0] @ x[1]
    total += 1
    product *= x[0]
    return total * kept + also_kept * product.sum()


def through_a_0d_view(x):
    h = x * x
    entry = h[0, 1, ...]
    entry *= x[1, 1]
    return h.sum()


@pytest.mark.parametrize(
    "f",
    [
        normalised_rows,
        leapfrog,
        diagonal,
        with_out,
        swapped,
        scalars_are_replaced,
        through_a_0d_view,
    ],
)
def test_a_program(f):
    assert_like_numpy(f, order=3)


@pytest.mark.parametrize("f", [normalised_rows, leapfrog, swapped])
def test_a_program_on_each_device_and_in_a_checkpoint(device, f):
    expected = mg.grad(f)(X)
    for version in (f, mg.checkpoint(f)):
        assert_allclose(mg.grad(version)(mg.tensor(X)).numpy(), expected)


def test_a_checkpointed_function_writes_into_its_argument():
    def step(h, x):
        h += np.tanh(h * x)

    def f(x, wrap):
        h = x * 1
        for _ in range(3):
            wrap(step)(h, x)
        return np.sum(h**2)

    assert_allclose(mg.hessian(f)(X, mg.checkpoint), mg.hessian(f)(X, lambda step: step))


def test_a_constant_becomes_tracked_for_its_views_too():
    x, state = mg.tensor([1.0, 2.0], requires_grad=True), mg.zeros((2, 2), float)
    first, second = state
    for _ in range(2):
        first += x * (second + 1)
        second[...] = first
    state.sum().backward()  # 2 Σ (2x + x²)
    assert x.grad.tolist() == [8, 12]


def test_a_detached_copy_keeps_its_values():
    x = mg.tensor([1.0, 2.0], requires_grad=True)
    h, seen = x * 1, []
    for _ in range(3):
        seen.append(h.detach())
        h[0] += x[1]
    assert [old[0].item() for old in seen] == [1, 3, 5]


def test_an_overwritten_nan_leaves_no_trace(device):
    def f(x):
        y = np.sqrt(x)
        y[x < 0] = 0
        return y.sum()

    with np.errstate(invalid="ignore"):
        assert mg.grad(f)(mg.tensor([-1.0, 4.0])).tolist() == [0, 0.25]


@pytest.mark.parametrize("derivative", [lambda f, x: mg.grad(f)(x), lambda f, x: mg.hvp(f, x, x)])
def test_filling_row_by_row_allocates_in_proportion_to_the_rows(derivative, monkeypatch):
    """A copy of the whole array at each step would take 300 times its size, in either pass."""

    def f(x):
        u = np.zeros_like(x, shape=(300, x.size))
        for i in range(299):
            u[i + 1] = np.sin(u[i]) + x
        return np.sum(u)

    x, copied, copy = np.full(500, 0.1), [], np.copy
    monkeypatch.setattr(np, "copy", lambda a, *order: copied.append(a.size) or copy(a, *order))
    monkeypatch.setitem(mg.core.IMPLEMENTATIONS, np.copy, mg.core.IMPLEMENTATIONS[copy])
    tracemalloc.start()
    derivative(f, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * 300 * x.nbytes
    assert sum(copied) < 25 * 300 * x.size


def under_no_grad(h):
    with mg.no_grad():
        view = h[0]
    view += h[1]


@pytest.mark.parametrize(
    ("write", "way_out"),
    [
        (lambda x: operator.iadd(x, 1), "no_grad"),
        (lambda x: operator.iadd(x.T[0], 1), "no_grad"),
        (lambda x: operator.iadd(np.zeros((2, 3)), x), "zeros_like"),
        (lambda x: np.add.at(np.zeros(2), [0], x[0, :1]), "zeros_like"),
        (lambda x: operator.setitem(np.zeros((2, 3)), 0, x[0]), "np.stack"),
        (lambda x: operator.setitem(mg.tensor([1, 2]), 0, x[0, 0]), "astype"),
        (lambda x: operator.iadd(mg.tensor([1, 2, 3]), x[0]), "does not fit"),
        (lambda x: operator.iadd(np.broadcast_to(x * 1, (2, 2, 3)), 1), "read-only"),
        (lambda x: under_no_grad(x * 1), "no_grad"),
    ],
)
def test_a_write_that_cannot_be_followed_is_refused(write, way_out):
    x = mg.tensor(X, requires_grad=True)
    with pytest.raises((TypeError, RuntimeError, ValueError), match=way_out):
        write(x)
    assert_array_equal(x.numpy(), X)
