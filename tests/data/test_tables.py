import contextlib
import gzip
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from minigrad import data

ROWS = [[0.5, 1, -2], [0.25, 0, 1000]]


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return data.read_array(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "0.5,1,-2\n0.25,0,1e3",
        "\ufeff0.5,1,-2\r\n0.25,0,1000\r\n",
        "0.5,1,-2\r0.25,0,1000\r",
        "a,b,c\n\n0.5, 1, −2\n,,\n0.25, 0, 1000\n \n",
        "a;b;c\n0,5;1;-2\n0,25;0;1000\n",
        "sep=;\na, in cm;b;c;;\n0.5;1;-2;;\n0.25;0;1000;;\n",
        '"a","b","c"\n"0,5","1","-2"\n"0,25","0","1000"\n',
        "My data; second try\n\na,b,c\n0.5,1,-2\n0.25,0,1000\n",
        "a\tb\tc\n0,5\t1\t-2\n0,25\t0\t1000\n",
        "# a b c\n 0.5   1  -2\n0.25   0 1000\n",
        ",0,1,2\n7,0.5,True,-2\n3,0.25,FALSE,1000\n",
        '"","V1","V2","V3"\n"x",0.5,1,-2\n"y",0.25,0,1000\n',
        "größe,b,c\n0.5,1,-2\n0.25,0,1000\n".encode("cp1252"),
    ],
)
def test_tables_as_people_save_them_read_alike(read, content):
    rows = read(content)
    assert (rows.dtype, rows.tolist()) == (np.float32, ROWS)


def test_one_row_one_column_and_gzip(read):
    assert read("1,5,3").tolist() == [[1, 5, 3]]
    assert read("body height\n1.5\n2").tolist() == [[1.5], [2]]
    assert read(gzip.compress(b"1;2"), "rows.csv.gz").tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows of numbers"),
        ("1,2\n3,4".encode("utf-16"), "UTF-8"),
        ("1,2\n\n3,x", "line 3, column 2 is 'x'"),
        ("1,x\n3,4", "line 1, column 2 is 'x'"),
        ("a,b\nNA,NA\n3,4", "line 2, column 1 is 'NA'"),
        ("1,2\n#N/A,4", "line 2, column 1 is '#N/A'"),
        ("1,nan", "column 2 is 'nan'"),
        ("1,1e39", "'1e39', not a finite float32"),
        ("1,,3", "line 1, column 2 is empty"),
        ("1,2,3\n4,5", "line 2 has 2 values ('4,5'), but line 1 has 3"),
        ('1,2\n3,"4', "line 2 is not valid CSV"),
        ("0,5;1.5", "'1.5', not a finite float32 number (the decimal mark is ','"),
        ("0,5;1.234,5", "thousands separators are not read"),
        ("a,b\n0,5,0,2", "decimal commas need semicolons"),
        ("height\n1,5\n2,5", "decimal commas need semicolons"),
        ("1,234;5", "line 1: '1,234' may hold a decimal mark or a thousands separator"),
        ("5;1.234", "pass decimal='.'"),
        ("0,1,2\n5,5,5", "header=True or header=False"),
    ],
)
def test_faulty_and_ambiguous_tables_are_named(read, content, message):
    with pytest.raises(ValueError, match="rows.csv .*" + re.escape(message)):
        read(content)


def test_options_and_other_cells_settle_an_ambiguity(read):
    assert read("1,125;5", decimal=",").tolist() == [[1.125, 5]]
    assert read("1,125;0,5").tolist() == [[1.125, 0.5]]
    assert read("0,1,2\n5,5,5", header=True).tolist() == [[5, 5, 5]]
    assert read("0,1,2\n5,5,5", header=False).tolist() == [[0, 1, 2], [5, 5, 5]]


@given(
    rows=arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=4),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " ."]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    named=st.booleans(),
)
def test_any_table_survives_being_saved(read, rows, marks, newline, named):
    cells = [[f"{value:.8e}".replace(".", marks[1]) for value in row] for row in rows]
    names = [[f"x{column}" for column in range(rows.shape[1])]] * named
    np.testing.assert_array_equal(read(newline.join(map(marks[0].join, names + cells))), rows)


@settings(max_examples=300)
@given(st.text('012,;."\n\t -e#a\0', max_size=20) | st.binary(max_size=20))
def test_any_content_gives_finite_rows_or_an_error_that_names_the_file(read, content):
    try:
        rows = read(content)
    except ValueError as error:
        assert "rows.csv" in str(error)
    else:
        assert rows.ndim == 2
        assert rows.size
        assert np.isfinite(rows).all()


@pytest.fixture
def npy(tmp_path):
    def npy(array):
        np.save(tmp_path / "saved.npy", array)
        return (tmp_path / "saved.npy").read_bytes()

    return npy


def test_a_stack_of_images_becomes_rows_of_its_own(read, npy):
    rows = read(npy(np.asfortranarray(np.arange(8, dtype=">i2").reshape(2, 2, 2))), "x.npy")
    assert (type(rows), rows.dtype, rows.flags.writeable) == (np.ndarray, np.float32, True)
    assert rows.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[{}]]), "not a .npy file of numbers"),
        (np.array([[1, np.nan]]), "NaN in row 0"),
        (np.array([[1e300]]), "too large"),
        (np.zeros((0, 3)), "empty"),
        (np.zeros(3), "2 axes"),
    ],
)
def test_faulty_arrays_are_named(read, npy, array, message):
    with pytest.raises(ValueError, match=message):
        read(npy(array), "x.npy")


@settings(max_examples=100)
@given(position=st.integers(0, 135), byte=st.integers(0, 255))
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_a_cut_npy_is_refused_and_a_damaged_one_never_crashes(read, npy, position, byte):
    content = npy(np.ones((2, 3)))
    with pytest.raises(ValueError, match="truncated"):
        read(content[:position], "x.npy")
    with contextlib.suppress(ValueError):
        assert read(content[:position] + bytes([byte]) + content[position + 1 :], "x.npy").size <= 6


def test_other_formats_are_told_what_to_save_as(read):
    with pytest.raises(ValueError, match=r"save the rows as \.npy or \.csv"):
        read(b"PK", "book.xlsx")
