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
        "2024 survey,,\ngröße,b,c\n# checked\n0.5,1,-2\n0.25,0,1000\n",
        "Exported, by me\na,b,c\n0.5,1,-2\n0.25,0,1000\n",
        "Title\n0.5,1,-2\n0.25,0,1000\n",
        '"a\n(cm)",b,c\n0.5,1,-2\n0.25,0,1000\n',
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
        ("1,2\n3,4".encode("utf-16"), "another encoding than UTF-8"),
        ("größe,b\n3,4".encode("cp1252"), "another encoding than UTF-8"),
        ("a,b\nyes,no\n1,0", "line 2, column 1 is 'yes'"),
        ("a,b\nlow,high\n1,0", "line 2, column 1 is 'low'"),
        ("a,b\nlow,\n1,0", "line 2, column 1 is 'low'"),
        ("size\nsmall\n1", "line 2, column 1 is 'small'"),
        ("id,2019\n1,0", "names, pass header=True"),
        ("1,2020_01", "'2020_01'"),
        ("1,2\n3", "line 2 has 1 values"),
        ("1,05\n2,5", "one with a decimal comma"),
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
        ("0,5;1.234,5", "thousands separators need decimal="),
        ("a,b\n0,5,0,2", "decimal commas need semicolons"),
        ("height\n1,5\n2,5", "one with a decimal comma"),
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


@pytest.mark.parametrize(
    "content",
    [
        "0\n0.5\n0.25",
        "0,1\n7,3\n2,8",
        "1,2,3\n9,0,4\n2,8,1",
        "2019,2020\n1500,900\n1700,2100",
        "10,25\n0.5,30.5\n12.5,3",
        "907,412\n1,0\n3,2",
        "400.2,401.9,403.1,404.8,406,407.7,409.1,410.6\n300,90,700,20,500,100,900,400",
    ],
)
def test_names_that_are_numbers_are_asked_about(read, content):
    rows = [list(map(float, line.split(","))) for line in content.split()]
    with pytest.raises(ValueError, match=r"line 1 may be data.*header=True or header=False"):
        read(content)
    np.testing.assert_allclose(read(content, header=False), rows)
    np.testing.assert_allclose(read(content, header=True), rows[1:])


@pytest.mark.parametrize("content", ["1,2\n3,4", "1,2,3\n4,5,6", "1,0\n0.5,0.25", "0,0,1\n1,0,0"])
def test_ordinary_first_rows_are_data(read, content):
    assert len(read(content)) == 2


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("height\n1,5\n2", {"decimal": ","}, [[1.5], [2]]),
        ("1,5\n2,5", {"decimal": ","}, [[1.5], [2.5]]),
        ("1,5 3\n2,5 4,25", {"decimal": ","}, [[1.5, 3], [2.5, 4.25]]),
        ('"1,5",3\n2,4', {"decimal": ","}, [[1.5, 3], [2, 4]]),
        ("title\n1,5\n2,5", {"decimal": "."}, [[1, 5], [2, 5]]),
        ("1.234;2 000,5", {"decimal": ","}, [[1234, 2000.5]]),
        ('"1,234",5', {"decimal": "."}, [[1234, 5]]),
        ("Title\na,b,c\n1,2,3", {"header": True}, [[1, 2, 3]]),
        ("# a b\n1 2\n3 4", {"header": True}, [[1, 2], [3, 4]]),
        ("yes,no\n1,2", {"header": True}, [[1, 2]]),
        (",2019,2020\nx,1,2", {"header": True}, [[1, 2]]),
    ],
)
def test_an_explicit_option_wins(read, content, options, rows):
    assert read(content, **options).tolist() == rows


def test_header_false_drops_no_row_of_text(read):
    with pytest.raises(ValueError, match="line 1, column 1 is 'a'"):
        read("a,b\n1,2", header=False)


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("a,b,c\n1,,\nNA,2,NaN\n", [[1, None, None], [None, 2, None]]),
        ("5,\n,\n\n,3\n", [[5, None], [None, None], [None, 3]]),
        ("a\tb\n\t\n\t2,5\n1\t?\n", [[None, None], [None, 2.5], [1, None]]),
        ('level\n1\n\n""\n4\n\n', [[1], [None], [None], [4]]),
    ],
)
def test_missing_values_become_nan_on_request(read, content, rows):
    np.testing.assert_array_equal(read(content, missing=True), np.array(rows, float))
    with pytest.raises(ValueError, match="missing=True"):
        read(content.replace('""', "NA"))


def test_a_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(data.files, "MOST_UNPACKED", 2**20)
    with pytest.raises(ValueError, match=r"rows.csv.gz unpacks to over 1 MiB"):
        read(gzip.compress(b"1,1\n" * 2**18) * 1000, "rows.csv.gz")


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
    content = newline.join(map(marks[0].join, names + cells))
    np.testing.assert_array_equal(read(content, header=None if named else False), rows)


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


def test_a_row_of_text_that_looks_like_a_comment_is_asked_about(tmp_path):
    (path := tmp_path / "fans.csv").write_text("name,age\nAda,36\n# 1 fan,20\nBo,4\n")
    with pytest.raises(ValueError, match="line 3 may be a comment"):
        data.read_table(path)
    path.write_text('name,age\nAda,36\n"# 1 fan",20\n# checked\nBo,4\n')
    assert list(data.read_table(path)["age"]) == [36, 20, 4]
