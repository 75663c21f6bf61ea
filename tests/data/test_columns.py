import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from minigrad.data import Columns, encode_labels
from minigrad.data.rows import column_statistics

NAN = np.nan


def table():
    return {
        "size": np.array([1.5, NAN, 3.0]),
        "day": np.array(["2012-01-01", "NaT", "2012-01-03"], "datetime64[D]"),
        "kind": np.array(["b", "a", " "], object),
        "count": np.array([NAN, 2, 4]),
        "notes": np.array([None] * 3),
    }


def test_numbers_stay_and_categories_become_one_hot():
    columns = Columns(table())
    assert list(columns.unused) == ["day", "notes"]
    assert_array_equal(
        columns.encode(table()), [[1.5, 0, 1, NAN], [NAN, 1, 0, 2], [3, NAN, NAN, 4]]
    )


def test_only_holes_are_filled_and_with_values_of_their_kind():
    filled = Columns(table()).fill(table(), np.tile([7.25, 0.4, 0.3, -2.6], (3, 1)))
    assert {name: list(cells) for name, cells in filled.items()} == {
        "size": [1.5, 7.25, 3],
        "kind": ["b", "a", "a"],
        "count": [2, 2, 4],
    }


def test_a_new_category_is_unknown_to_the_model_and_kept_in_the_table():
    columns, new = Columns(table()), table() | {"kind": np.array(["c", "a", "b"], object)}
    assert np.isnan(columns.encode(new)[0, 1:3]).all()
    assert list(columns.fill(new, np.zeros((3, 4)))["kind"]) == ["c", "a", "b"]


def test_identifiers_are_not_categories():
    assert list(Columns({"id": np.array([f"row {n}" for n in range(50)])}).unused) == ["id"]


@pytest.mark.parametrize(
    "size, fault", [(np.array([1, "big", 2], object), "holds 'big'"), (np.full(3, np.inf), "inf")]
)
def test_a_column_of_numbers_must_stay_one(size, fault):
    with pytest.raises(ValueError, match=f"column 'size' .*{fault}"):
        Columns(table()).encode(table() | {"size": size})


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(ValueError, match="two columns are called 'a'"):
        Columns(pd.DataFrame([[1, 2]], columns=["a", "a"]))


@pytest.mark.parametrize(
    "values, labels, classes",
    [
        (["b", "", "a", " ", "-1"], [1, -1, 0, -1, -1], ["a", "b"]),
        (["b", None, "a", NAN], [1, -1, 0, -1], ["a", "b"]),
        (pd.Series(["b", None, "a"], dtype="string"), [1, -1, 0], ["a", "b"]),
        (pd.Series([10, None, 9], dtype="Int64"), [1, -1, 0], [9, 10]),
        ([3, -1, 0], [1, -1, 0], [0, 3]),
        ([1, -1, NAN], [1, 0, -1], [-1, 1]),
    ],
)
def test_labels(values, labels, classes):
    assert [list(part) for part in encode_labels(values)] == [labels, classes]


def test_statistics_over_several_blocks_are_those_of_the_whole():
    x = np.random.default_rng(0).normal(1e6, 1, (200_000, 3))
    x[::3, 1] = NAN
    expected = [f(x, axis=0) for f in (np.nanmean, np.nanvar, np.nanmin, np.nanmax)]
    assert_allclose(column_statistics(x), [(~np.isnan(x)).sum(axis=0), *expected])
