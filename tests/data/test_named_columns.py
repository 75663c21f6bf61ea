"""`read_table`: the kinds of column, and writing a file back with only its holes changed."""

import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from minigrad import data


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "in.csv").write_bytes(content.encode())
        return data.read_table(tmp_path / "in.csv", **options)

    return read


@pytest.fixture
def fill(read, tmp_path):
    def fill(content, ignore=(), **columns):
        filled = {name: np.array(values) for name, values in columns.items()}
        read(content, ignore=ignore).write_filled(tmp_path / "out.csv", filled)
        return (tmp_path / "out.csv").read_bytes().decode()

    return fill


@pytest.mark.parametrize(
    "content",
    [
        "day,kind,x\n2012/01/31,a b,0.1\n2012/02/01,NA,\n",
        "day,kind,x\n20120131,a b,0.1\n20120201,,NA\n,,\n,,\n",
        "Report, by me;;\n;;\nday;kind;x\n31.01.2012;a b;0,1\n01.02.2012;;\n",
        "day\tkind\tx\r\n31/01/2012\t a b \t0.1\r\n01/02/2012\t?\t\r\n",
        '"","day","kind","x"\n"7","1/31/2012 00:00","a b",1e-1\n"3","2/1/2012 00:00",NA,NA\n',
        "day,kind,x\n2012-01-31T01:00+01:00,a b,.1\n2012-02-01T00:00Z,,\n",
    ],
)
def test_numbers_text_and_dates_read_alike_however_they_are_saved(read, content):
    table = read(content)
    assert list(table) == ["day", "kind", "x"]
    assert_array_equal(table["day"], np.array(["2012-01-31", "2012-02-01"], "datetime64[D]"))
    assert table["kind"].tolist() == ["a b", None]
    assert_array_equal(table["x"], [0.1, np.nan])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("20120131 20120132", [20120131, 20120132]),  # no such day
        ("01/02/2024 03/02/2024", None),  # day and month could be either
        ("Rain rain. ＲＡＩＮ Rain", ["Rain"] * 4),
        ("AA Aa aa None Na", None),
        ("1 2 3+ 1 2 3+", None),
        ("1 17 A/5 PC17 STON2 C.A.3 4 5 6", None),
        ("x|y z|w", None),
    ],
)
def test_what_a_column_is_taken_for(read, cells, expected):
    table = read("a,b\n" + "".join(f"{cell},0.5\n" for cell in cells.split()))
    assert table["a"].tolist() == (expected or cells.split())


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("cat,1.5\ndog,2.5", ["column 1", "column 2"]),
        ("cap,smell\nflat,foul\nbell,sweet", ["cap", "smell"]),
        ("No,year,pm\n1,2010,3\n2,2010,4", ["No", "year", "pm"]),
        ("x,,x\n1,2,3", ["x", "column 2", "x (column 3)"]),
    ],
)
def test_every_column_has_a_name_of_its_own(read, content, names):
    assert list(read(content)) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,1.5\n2,#DIV/0!\n3,2.5", "line 3, column 'b' is '#DIV/0!'"),
        ("a,b\n1,1.5 kg\n2,2.5 kg", "pass ignore=['b']"),
        ("a,b\n1,1.5\n2,(2.5)", "line 3, column 'b' is '(2.5)'"),
        ("a,b\nx,1\ny,2\nTotal,3", "line 4 is a row of totals"),
        ("a,b\nsoon,1\n" + "2012-01-01,1\n" * 10, "line 2, column 'a' is 'soon', not a date"),
        ("flat,foul\nbell,foul\nflat,sweet", "header=True or header=False"),
        ("land,2019,2020\nx,1.5,2.5\ny,0.5,1", "header=True or header=False"),
    ],
)
def test_a_stray_cell_does_not_turn_a_column_into_categories(read, content, message):
    with pytest.raises(ValueError, match="in.csv .*" + re.escape(message)):
        read(content)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Title\nid,x\n007,1.50\n008,NA\n,\n,\n", "Title\nid,x\n007,1.50\n008,2.3\n"),
        ('\ufeffa;x\r\n"p;q";1,25\r\n"r;\ns"; ', '\ufeffa;x\r\n"p;q";1,25\r\n"r;\ns";2,35'),
        (',x,a\n"p",1, "q,r"\n"s",, "t,u"\n', ',x,a\n"p",1, "q,r"\n"s",2, "t,u"\n'),
        ("a x b\n1   1 2\n 3  NA 4\n", "a x b\n1   1 2\n 3 2 4\n"),
        ("x\n1\n\n3\n", "x\n1\n2\n3\n"),
    ],
)
def test_only_the_holes_change(read, fill, before, after):
    assert fill(before, x=np.full(len(read(before)["x"]), 2.3456)) == after


def test_new_cells_are_spelled_like_the_old_and_ignored_columns_are_copied(fill):
    before = 'odd,on,kind\n1 kg,True,"a,b"\n2 kg,,\n3 kg,False,c\n'
    after = fill(before, ["odd"], on=[0.0, 1, 1], kind=np.array(["a,b"] * 3, object))
    assert after == before.replace("2 kg,,", '2 kg,True,"a,b"')


def test_an_array_is_written_back_exactly(tmp_path):
    np.save(tmp_path / "x.npy", [[20120101, 1 / 3], [20120103, np.nan]])
    table = data.read_table(tmp_path / "x.npy", ignore=["column 1"])
    assert table.write_filled(tmp_path / "x.csv", {"column 2": np.array([9, 0.5])}) == 1
    written = np.loadtxt(tmp_path / "x.csv", delimiter=",")
    assert written.tolist() == [[20120101, 1 / 3], [20120103, 0.5]]


@given(
    notes=st.lists(st.text('ab,;" \n', max_size=6), min_size=3, max_size=3),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_beside_a_hole_survives(fill, notes, separator):
    def saved(x):
        rows = [("note", "x", "y"), *zip([f"n{note}" for note in notes], x, "456", strict=True)]
        csv.writer(file := io.StringIO(), delimiter=separator).writerows(rows)
        return file.getvalue()

    assert fill(saved(["1", "", "3"]), x=[2.0] * 3) == saved("123")


@settings(max_examples=300)
@given(st.text('012,;."\n\t -e#a/', max_size=20))
def test_any_content_gives_columns_of_one_length_or_an_error_that_names_the_file(read, content):
    try:
        table = read(content)
    except ValueError as error:
        assert "in.csv" in str(error)
    else:
        assert len({len(column) for column in table.values()} - {0}) == 1


@pytest.mark.parametrize("note", ["to do\n# first\nthen", "to do\n# last"])
def test_a_line_within_a_quoted_cell_is_no_comment(read, note):
    table = read(f'a,b,note\n1.5,2,"{note}"\n2.5,3,done\n3.5,4,done\n')
    assert list(table["note"]) == [note, "done", "done"]
