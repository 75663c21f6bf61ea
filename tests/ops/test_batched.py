"""Every row of table.py under `vmap`, against a loop over the rows."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad.arrays.batched import RULES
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


def check_values_on_varied_calls(name):
    """The simplest call, which Hypothesis tries first, hides most mistakes about axes."""

    @settings(max_examples=12, phases=[Phase.generate], report_multiple_bugs=False)
    @given(data=st.data())
    def check(data):
        case = Case(name, data)
        xs = [np.stack([x, 0.97 * x, 0.9 * x]) for x in case.xs]

        def values(xs):
            return [result for result in case(xs) if not isinstance(result, np.dtype)]

        rows = [[x[i, ...] for x in xs] for i in range(3)]
        assert_same(mg.vmap(values)(xs), stacked(values, rows))

    check()


@pytest.mark.parametrize("name", ROWS)
def test_every_op_with_varied_axes_shapes_and_options(name):
    check_values_on_varied_calls(name)


WRONG_ROLLS = {
    "counts the batch as an axis": lambda rows, shift, axis: np.roll(rows, shift, axis),
    "misplaces a negative axis": lambda rows, shift, axis: np.roll(rows, shift, axis + 1),
    "always takes the last axis": lambda rows, shift, axis: np.roll(rows, shift, -1),
    "rolls backwards": lambda rows, shift, axis: np.roll(rows, -shift, axis + (axis >= 0)),
}


@pytest.mark.parametrize("mistake", [*WRONG_ROLLS, "flattens the batch too"])
def test_a_wrong_rule_for_roll_is_caught(mistake, monkeypatch):
    right = RULES[np.roll]

    def wrong(batch, function, a, shift, axis=None):
        if (axis is None) == (mistake in WRONG_ROLLS):
            return right(batch, function, a, shift, axis)
        return batch.hide(WRONG_ROLLS.get(mistake, np.roll)(batch.rows(a), shift, axis))

    monkeypatch.setitem(RULES, np.roll, wrong)
    with pytest.raises(AssertionError):
        check_values_on_varied_calls("roll")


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
