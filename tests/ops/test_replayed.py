"""Every row of table.py, recorded at one point and replayed at another, against the plain call."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from tests.ops.table import ROWS
from tests.ops.test_table import Case, assert_same

READ_VALUES = {"nonzero", "flatnonzero", "argwhere", "allclose", "array_equal"}
READ_VALUES |= {"array_equiv", "min_scalar_type", "shares_memory", "may_share_memory", "ix_"}


@pytest.mark.filterwarnings("error:jit calls")
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ROWS if name not in READ_VALUES])
def test_values_and_two_derivatives(name):
    @settings(max_examples=2)
    @given(data=st.data())
    def check(data):
        case = Case(name, data)
        v = case.direction()

        def loss(xs):
            return sum(np.sin(result).sum() for result in case(xs))

        def f(xs):
            derivatives = [] if case.row.constant else mg.grad(loss)(xs) + mg.hvp(loss, xs, v)
            return case([mg.tensor(x) for x in xs]) + derivatives

        # The table's helpers hold Hypothesis's state, which `jit` would not see through.
        fast = mg.jit(Opaque(f))
        for xs in (case.xs, [0.97 * x for x in case.xs]):
            assert_same(fast(xs), [mg.raw(y) for y in f(xs)])
        assert fast.replays == 2, fast.obstacle

    check()


class Opaque:
    def __init__(self, f):
        self.f = f

    def __call__(self, xs):
        return self.f(xs)

    def _captured_state(self):
        return []
