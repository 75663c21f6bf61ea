import re

import numpy as np
import pytest

from minigrad import data
from minigrad.arrays import devices


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_arrays_are_not_copied(dtype):
    rows = np.zeros((4, 6), dtype)[::2, ::3]
    rows.flags.writeable = False
    assert data.check_rows(rows, 2, unit_interval=True) is rows


@pytest.mark.parametrize(
    "values",
    [
        [[True, False]],
        np.array([[1, 0]], np.uint8),
        ((1, 0.0),),
        np.array([[True, 0.0]], object),
        np.ma.array([[1.0, 0.0]]),
    ],
)
def test_other_kinds_of_numbers_become_floats(values):
    rows = data.check_rows(values)
    assert type(rows) is np.ndarray
    assert rows.dtype.kind == "f"
    assert rows.tolist() == [[1, 0]]


def test_device_arrays_come_to_the_host(gpu):
    assert data.check_rows(devices.asarray([[0.5]])).tolist() == [[0.5]]
    assert type(data.check_labels(devices.asarray([1]), 1, 2)) is np.ndarray


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[0, 0], [0, np.nan]], "NaN in row 1, column 1"),
        ([[0, 0], [-np.inf, 0]], "-inf in row 1, column 0"),
        ([[0, 255]], "255 in row 0, column 1): divide 8-bit pixels by 255"),
        ([[0, -0.5]], "-0.5 in row 0, column 1): rescale"),
        ([], "empty"),
        (np.zeros((0, 2)), "empty"),
        ([[0, 0, 0]], "3 columns, where 2 are expected"),
        ([0, 1], "single row"),
        (np.zeros((3, 1, 2)), "reshape(len(x), -1)"),
        ([[0, 1], [0]], "ragged"),
        ([["0", "1"]], "holds text"),
        ([[0, None]], "holds None"),
        ([[0, 1j]], "complex"),
        (np.ma.array([[0, 1]], mask=[[0, 1]]), "masked"),
    ],
)
def test_faulty_rows_are_named(values, message):
    with pytest.raises(ValueError, match="^images .*" + re.escape(message)):
        data.check_rows(values, 2, unit_interval=True, name="images")


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ([np.arange(0, 250, 3)], "by 255"),
        ([np.arange(64) % 3], "divide levels by 2, or make classes one-hot"),
        ([np.linspace(0, 200, 64)], "rescale each column"),
        ([[-1, 1]], "(x + 1) / 2"),
        ([[0, 1.00001]], "np.clip"),
    ],
)
def test_advice_fits_the_data(values, advice):
    with pytest.raises(ValueError, match=re.escape(advice)):
        data.check_rows(values, unit_interval=True)


@pytest.mark.parametrize("values", [[[1, np.nan]], [[1, None]], np.ma.array([[1, 7]], mask=[0, 1])])
def test_missing_values_are_admitted_on_request(values):
    rows = data.check_rows(values, unit_interval=True, missing=True)
    np.testing.assert_array_equal(rows, [[1, np.nan]])


def test_missing_values_hide_no_other_fault():
    with pytest.raises(ValueError, match="inf in row 0, column 1"):
        data.check_rows([[np.nan, np.inf]], missing=True)
    with pytest.raises(ValueError, match=r"2\.0 in row 0, column 1"):
        data.check_rows([[np.nan, 2]], unit_interval=True, missing=True)
    assert np.isnan(data.check_rows([[np.nan]], unit_interval=True, missing=True)).all()


def test_a_sparse_matrix_is_told_to_become_dense():
    with pytest.raises(ValueError, match="toarray"):
        data.check_rows(pytest.importorskip("scipy.sparse").eye(2))


def test_labels_become_int64():
    labels = data.check_labels([2.0, -1.0, 0.0], 3, 3, allow_unlabelled=True)
    assert (labels.dtype, labels.tolist()) == (np.int64, [2, -1, 0])
    assert data.check_labels([True, False], 2, 2).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 3], "row 1 is 3"),
        ([-1, 0], "row 0 is -1"),
        ([0, 1.5], "row 1 is 1.5"),
        ([0, np.nan], "row 1 is nan"),
        ([0], "1 labels for 2 rows"),
        ([[0, 1], [1, 0]], "one-hot"),
        (["cat", "dog"], "text"),
    ],
)
def test_faulty_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        data.check_labels(labels, 2, 3)


@pytest.mark.parametrize("count", [0, -1, 2.0, "3", None])
def test_a_count_is_a_whole_number_from_one_up(count):
    with pytest.raises(ValueError, match=f"steps must be a whole number.*{count}"):
        data.check_counts(n=np.int64(1), steps=count)
