"""Every row of table.py gives what NumPy gives: on odd inputs too, and in the same memory."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.functional.trees import leaves
from tests.ops.table import ROWS
from tests.ops.test_table import Case

FLOATS = (np.float32, np.float64, np.float16)
OURS = {mg.sigmoid, mg.softplus, mg.relu, mg.softmax, mg.log_softmax, mg.logsumexp, mg.replace}
NUMPYS = [name for name, row in ROWS.items() if row.function not in OURS and "scipy" not in name]


def mixed_dtypes(case):
    """One float among floats, integers and booleans."""
    kinds = [case.draw.one(np.int8, bool, np.uint8, np.int64, *FLOATS) for _ in case.xs]
    kinds[case.draw.int(0, len(kinds) - 1)] = case.draw.one(*FLOATS)
    spread = {"f": lambda x: x, "i": lambda x: 60 * x, "u": lambda x: 60 * abs(x), "b": np.signbit}
    return [np.array(spread[np.dtype(k).kind](x), k) for x, k in zip(case.xs, kinds, strict=True)]


def low_precision(case):
    return [x.astype(np.float32) for x in case.xs]


def infinities(case):
    rng = case.draw.rng
    odd = [np.inf, -np.inf, np.inf, 0, np.nan]
    return [np.where(rng.random(x.shape) < 0.25, rng.choice(odd, x.shape), x) for x in case.xs]


def extreme_scales(case):
    scale = case.draw.one(1e-200, 1e200)
    return [np.array(x * scale) for x in case.xs]


def rank_one(case):
    """Exactly so: the entries are powers of 2."""
    return [2.0 ** np.indices(x.shape).sum(0) if x.ndim > 1 else x for x in case.xs]


NUMBERS_DO_NOT_WIDEN = {np.diff}
# Whether a sum with infinite terms is infinite or NaN depends on how it is bracketed.
EXEMPT = {np.einsum: (infinities,)}
EXEMPT[np.insert] = (mixed_dtypes,)  # it refuses to round a tracked value
EXEMPT[np.polyfit] = (infinities, extreme_scales)
# A factorisation of an infinite matrix means nothing. LAPACK may raise an error, or never return.
for function in ("qr", "lstsq", "svd", "svdvals", "pinv", "norm", "matrix_norm"):
    EXEMPT[getattr(np.linalg, function)] = (infinities,)


def outcome(compute):
    with warnings.catch_warnings(action="ignore"):
        try:
            return compute()
        except (ValueError, TypeError, ZeroDivisionError) as error:
            return error


@pytest.mark.parametrize("name", NUMPYS)
@settings(max_examples=3)
@given(data=st.data())
def test_values_and_dtypes_are_numpys(name, data):
    case = Case(name, data)
    for change in (mixed_dtypes, low_precision, infinities, extreme_scales, rank_one):
        if change in EXEMPT.get(case.row.function, ()):
            continue
        if "-complex" in name and change in (infinities, extreme_scales):
            continue  # whether a complex product overflows to ∞ or to NaN depends on its formula
        xs = change(case)
        expected = outcome(lambda xs=xs: case(xs, case.row.reference))
        if isinstance(expected, Exception):
            continue
        tensors = [mg.tensor(x, requires_grad=x.dtype.kind == "f") for x in xs]
        results = outcome(lambda tensors=tensors: case(tensors))
        assert not isinstance(results, Exception), (change.__name__, results)
        least = max(np.finfo(x.dtype).eps for x in xs if x.dtype.kind == "f")
        has_number = any(type(leaf) in (int, float) for leaf in leaves(case.args))
        for result, wanted in zip(results, expected, strict=True):
            if isinstance(wanted, np.dtype):
                assert result == wanted
                continue
            result, wanted = np.asarray(mg.raw(result)), np.asarray(wanted)
            if not (has_number and case.row.function in NUMBERS_DO_NOT_WIDEN):
                assert result.dtype == wanted.dtype, change.__name__
            if change is extreme_scales and wanted.dtype.kind == "f":  # overflows, in any order
                result, wanted = (np.where(np.isfinite(y), y, np.nan) for y in (result, wanted))
            size = float(abs(wanted[np.isfinite(wanted)]).max(initial=0))
            size = max(size, 1) if change is rank_one else size  # a residual of 0 is all rounding
            assert result.shape == wanted.shape
            assert_allclose(
                result, wanted, 30 * least, 100 * float(least) * size, err_msg=change.__name__
            )


def strided(x):
    """The same values, in memory with gaps."""
    return np.repeat(x[..., None], 2, -1)[..., 0]


@pytest.mark.parametrize("name", [name for name in NUMPYS if ROWS[name].run is ROWS[name].function])
@settings(max_examples=3)
@given(data=st.data())
def test_a_result_shares_memory_where_numpys_does(name, data):
    """Writes go through views, so this decides what a program computes."""
    case = Case(name, data)
    for layout in (np.array, strided, lambda x: np.array(x, order="F")):
        xs = [layout(x) for x in case.xs]
        tensors = [mg.Tensor(x) for x in xs]
        for x in tensors:
            x.requires_grad = True
        with warnings.catch_warnings(action="ignore"):  # about what broadcast_arrays returns
            for result, wanted in zip(case(tensors), case(xs, case.row.reference), strict=True):
                if not isinstance(wanted, np.ndarray):
                    wanted = np.array(wanted)
                found = np.asarray(mg.raw(result))
                for tensor, x in zip(tensors, xs, strict=True):
                    assert np.shares_memory(found, x) == np.shares_memory(wanted, x)
                    assert result is tensor or wanted is not x
                # Whether a later reshape is a view depends on this.
                if layout is np.array and wanted.flags.c_contiguous:
                    assert found.flags.c_contiguous
