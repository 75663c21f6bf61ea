"""Every row of table.py against NumPy's values and against finite differences."""

import operator
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.arrays import devices
from minigrad.core import IMPLEMENTATIONS
from minigrad.functional.trees import leaves
from tests.ops.table import ROWS, Draw


def is_variable(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def substitute(value, change):
    """`value`, with `change` applied to each array in it."""
    if isinstance(value, list | tuple):
        return type(value)(substitute(item, change) for item in value)
    return change(value) if isinstance(value, np.ndarray) else value


class Case:
    """One drawn call, as a function from its float arrays, `xs`, to a list of results."""

    def __init__(self, name, data):
        self.row, self.draw = ROWS[name], Draw(data)
        self.args, self.kwargs = self.row.draw(self.draw)
        self.xs = [leaf for leaf in leaves(self.args) if is_variable(leaf)]

    def __call__(self, xs, function=None):
        device, remaining = devices.device_of(mg.raw(xs[0])), iter(xs)
        args = substitute(
            self.args, lambda a: next(remaining) if is_variable(a) else devices.asarray(a, device)
        )
        return leaves((function or self.row.run)(*args, **self.kwargs))

    def expected(self):
        return self(self.xs, self.row.reference)

    def direction(self):
        return [self.draw.array(x.shape) for x in self.xs]


def assert_same(results, expected, tolerance=1e-11):
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, np.dtype):
            assert result == wanted
            continue
        result, wanted = devices.asarray(mg.raw(result), "cpu"), np.asarray(wanted)
        assert result.shape == wanted.shape
        assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)


def slope(f, xs, vs, step=1e-6):
    above, below = (f([x + h * v for x, v in zip(xs, vs, strict=True)]) for h in (step, -step))
    return [(a - b) / (2 * step) for a, b in zip(above, below, strict=True)]


def check_values(case):
    """With tensors in all the places, and then in one of them beside plain arrays."""
    expected, place = case.expected(), case.draw.int(0, len(case.xs) - 1)
    tensors = [mg.tensor(x, requires_grad=True) for x in case.xs]
    results = case(tensors)
    assert_same(results, expected)
    assert [np.asarray(mg.raw(r)).dtype for r in results] == [np.asarray(e).dtype for e in expected]
    if len(case.xs) > 1 and case.row.function not in ONLY_FIRST_DISPATCHES:
        assert_same(case([*case.xs[:place], tensors[place], *case.xs[place + 1 :]]), expected)
    assert_same(tensors, case.xs, tolerance=0)
    return results


ONLY_FIRST_DISPATCHES = {np.trapezoid}  # NumPy does not look for a tensor in `dx`


def check_float32(case):
    xs = [mg.tensor(x, np.float32) for x in case.xs]
    results, pullback = mg.vjp(case, xs)
    assert_same(results, case.expected(), tolerance=2e-3)
    assert all(g.dtype == np.float32 for g in pullback(results))


def check_derivatives(case):
    assert mg.gradcheck(case, case.xs, order=2)
    v, w = case.direction(), case.direction()

    def tangent(xs):
        return mg.jvp(case, xs, v)[1]

    first, second = mg.jvp(tangent, case.xs, w)
    assert_same(first, slope(lambda xs: case(xs, case.row.reference), case.xs, v), 1e-5)
    assert_same(second, slope(tangent, case.xs, w), 1e-5)


@pytest.mark.parametrize("name", [name for name in ROWS if not ROWS[name].constant])
def test_values_and_derivatives(name):
    @settings(max_examples=3 if name.startswith("scipy") else 8)  # those have few options
    @given(data=st.data())
    def check(data):
        case = Case(name, data)
        check_values(case)
        check_float32(case)
        check_derivatives(case)

    check()


@pytest.mark.parametrize("name", [name for name in ROWS if ROWS[name].constant])
@settings(max_examples=3)
@given(data=st.data())
def test_functions_without_a_gradient_give_plain_values(name, data):
    assert not any(isinstance(result, mg.Tensor) for result in check_values(Case(name, data)))


def is_compared_on_the_gpu(name):
    # With no card, the CUDA of CuPy's special functions, `lexsort` and `matrix_rank` cannot run.
    # CuPy's `partition` orders the two sides in its own way, and sparse factors are the host's.
    others = ("lexsort", "linalg.matrix_rank", "partition", "matmul-sparse")
    special = re.match(r"scipy.(special|stats)", name) and "gammaln" not in name
    return not special and name.removesuffix("-complex") not in others


@pytest.mark.parametrize("name", [name for name in ROWS if is_compared_on_the_gpu(name)])
def test_the_gpu_path_agrees_with_the_cpu(gpu, name):
    check_on_the_gpu(name)


@settings(max_examples=3)
@given(data=st.data())
def check_on_the_gpu(name, data):
    case = Case(name, data)
    v = case.direction()

    def loss(xs):
        return sum(np.sin(result).sum() for result in case(xs))

    def results(device):
        xs = [mg.tensor(x, device=device) for x in case.xs]
        return case(xs) + ([] if case.row.constant else mg.grad(loss)(xs) + mg.hvp(loss, xs, v))

    found = results("gpu")
    assert all(result.device == "gpu" for result in found if isinstance(result, mg.Tensor))
    devices.set_device("cpu")
    expected = [mg.raw(result) for result in results("cpu")]
    devices.set_device("gpu")
    assert_same(found, expected, 1e-8)


def test_every_op_has_a_row():
    ours = {
        f
        for f, op in IMPLEMENTATIONS.items()
        if getattr(getattr(op, "func", op), "__module__", "").startswith("minigrad.")
        and not getattr(op, "__module__", "").startswith("minigrad.guards")
        and not isinstance(getattr(f, "__self__", None), np.ufunc)
    }
    exported = (getattr(mg, name) for name in mg.__all__)
    ours |= {f for f in exported if getattr(f, "__module__", "").startswith("minigrad.ops")}
    # test_usage.py and ../test_writes.py have these.
    hooks = {devices.move, operator.setitem, mg.tensor, mg.zeros, mg.ones, mg.full}
    hooks |= {np.zeros_like, np.ones_like, np.empty_like, np.common_type}
    hooks |= {np.array2string, np.array_repr, np.array_str}
    hooks |= {np.save, np.savetxt, np.savez, np.savez_compressed}
    assert ours - hooks - {row.function for row in ROWS.values()} == set()


def test_the_manual_lists_every_op():
    manual = (Path(__file__).parents[2] / "docs/api/operations.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(?:mg)?\.?(\w+)`", manual)) | {"getitem"}
    assert {row.function.__name__ for row in ROWS.values()} - listed == set()
