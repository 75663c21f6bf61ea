"""Every row of table.py under `vmap`, against a loop over the rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from tests.ops.table import ROWS
from tests.ops.test_table import Case, assert_same


def stacked(f, batch):
    return [np.stack(parts) for parts in zip(*[f(row) for row in batch], strict=True)]


def check_values_and_gradients(case):
    axes = [case.draw.one(None, 0) for _ in case.xs]
    axes[case.draw.int(0, len(axes) - 1)] = 0
    xs = [
        x if axis is None else np.stack([x, 0.97 * x])
        for x, axis in zip(case.xs, axes, strict=True)
    ]
    rows = [
        [x if axis is None else x[i, ...] for x, axis in zip(xs, axes, strict=True)] for i in (0, 1)
    ]

    def values(xs):
        return [result for result in case(xs) if not isinstance(result, np.dtype)]

    def loss(xs):
        return sum(np.sin(result).sum() for result in values(xs))

    expected = stacked(values, rows)
    mapped = mg.vmap(values, [axes])
    assert_same(mapped(xs), expected)
    assert_same(mapped([mg.tensor(x, requires_grad=True) for x in xs]), expected)
    if not case.row.constant:
        each = stacked(mg.grad(loss), rows)
        assert_same(mg.vmap(mg.grad(loss), [axes])(xs), each, 1e-9)
        summed = [g.sum(axis=0) if axis is None else g for g, axis in zip(each, axes, strict=True)]
        assert_same(mg.grad(lambda xs: mg.vmap(loss, [axes])(xs).sum())(xs), summed, 1e-9)


def check_many_directions_to_second_order(case):
    directions = [case.direction(), case.direction()]

    def f(v):
        curved = mg.hvp(lambda xs: sum(np.sin(y).sum() for y in case(xs)), case.xs, v)
        return mg.jvp(case, case.xs, v)[1] + curved

    assert_same(mg.vmap(f)(stacked(list, directions)), stacked(f, directions), 1e-9)


@pytest.mark.parametrize("examples", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ROWS)
def test_every_op_row_by_row(name, examples):
    @settings(max_examples=examples)
    @given(data=st.data())
    def check(data):
        case = Case(name, data)
        check_values_and_gradients(case)
        if not case.row.constant:
            check_many_directions_to_second_order(case)

    check()
