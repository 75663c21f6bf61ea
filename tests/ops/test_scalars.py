"""A result with no axes is a scalar or a 0-d array, as in NumPy. `+=` tells them apart."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from tests.ops.table import ROWS
from tests.ops.test_table import Case


def changes_in_place(result):
    alias = result
    alias *= 1
    return alias is result


def kinds_of(results):
    floats = [x for x in results if not isinstance(x, np.dtype) and np.result_type(x).kind == "f"]
    return [changes_in_place(x) for x in floats if np.ndim(x) == 0]


@pytest.mark.filterwarnings("ignore:jit calls")
@pytest.mark.parametrize("name", ROWS)
def test_every_op_gives_numpys_kind(name):
    @settings(max_examples=12, phases=["generate"])
    @given(data=st.data())
    def check(data):
        case = Case(name, data)
        try:
            expected = kinds_of(case.expected())
        except ValueError:  # a read-only view
            return
        if not expected:
            return
        assert kinds_of(case([mg.tensor(x) for x in case.xs])) == expected, "tensor"
        found = []

        def row(xs):
            found.append(kinds_of(case([x[...] for x in xs])))

        mg.vmap(row)([x[None] for x in case.xs])
        assert found == [expected], "vmap"

    check()
