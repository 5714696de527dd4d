"""A CSV file gives the clean file's numbers, or an error that names the cause."""

import numpy as np
import pytest

from sentei import SenteiError
from sentei.cli import spreadsheet
from sentei.cli.spreadsheet import Layout, read_sheet

CLEAN = "speed,heat,fault\n1480.5,-0.12,0\n2950,0.031,1\n"
VALUES, LABELS = [[1480.5, -0.12], [2950, 0.031]], [[0], [1]]

SAME = {
    "clean": CLEAN,
    "Excel's UTF-8": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "Windows code page": CLEAN.replace("heat", "°C").encode("cp1252"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped, with decimal commas": "speed;heat;fault\n1.480,5;-0,12;0\n2.950;0,031;1\n",
    "grouped, with spaces": "speed;heat;fault\n1\u202f480,5;−0,12;0\n2 950;0,031;1\n",
    "grouped, in quotes": 'speed,heat,fault\n"1,480.5",-0.12,0\n"2,950",0.031,1\n',
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title and gaps": "Run 7; bench B,,\n,,\n" + CLEAN.replace("0\n", "0\n,,\n\n") + ",,\n",
    "spare cells": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "pandas": ",speed,heat,fault\n7,1480.5,-0.12,0\n3,2950,0.031,1\n",
    "savetxt": "# speed heat fault\n1.4805e+03 -1.2e-01 0e+00\n2.95e+03 3.1e-02 1e+00\n",
    "two files joined": CLEAN.replace("0\n", "0\nspeed,heat,fault\n"),
    "label first, in capitals": "FAULT,speed,heat\n0,1480.5,-0.12\n1,2950,0.031\n",
}

REFUSED = [
    (CLEAN.replace("0.031", ""), "line 3, column 'heat' is empty"),
    (CLEAN.replace("0.031", "#DIV/0!"), "line 3, column 'heat': '#DIV/0!' is not a number"),
    (CLEAN.replace("0.031", "NaN"), "line 3, column 'heat': nan is not a finite"),
    (CLEAN.replace("0.031", "1e39"), "line 3, column 'heat': 1e[+]39 is not a finite"),
    (CLEAN.replace("0.031", "0,031"), "line 3 has 4 cells, but line 1 has 3"),
    (CLEAN + "Total,0,1\n", "line 4, column 'speed': 'Total'"),
    (CLEAN.replace(",1\n", ",worn\n"), "'worn' is not a number.*--classes"),
    (CLEAN.replace("heat", "fault"), "2 columns named 'fault'"),
    (CLEAN.replace("fault", "state"), "no column 'fault': its columns are 'speed', 'heat', 'state'"),
    ("speed;fault\n1.234;0\n5.678;1\n", "'1.234' may be a fraction or thousands"),
    ("speed;fault\n1,5;0\n2.5;1\n", "line 3.*decimal mark"),
    ("NA,2,0\n1,2,1\n", "line 1 may be names or data"),
    ("0,1,2\n5,5,1\n", "line 1 may be names or data"),
    ("speed,fault\n", "no rows of numbers"),
    ("", "is empty"),
    (CLEAN.encode("utf-16"), "not UTF-8"),
]


def read(tmp_path, content, **layout):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sheet(path, Layout(**layout))


@pytest.mark.parametrize("form", SAME)
def test_a_saved_form_gives_the_clean_numbers(tmp_path, form):
    sheet = read(tmp_path, SAME[form], label=("fault",))
    assert (sheet.values.tolist(), sheet.labels.tolist()) == (VALUES, LABELS)


@pytest.mark.parametrize(("content", "cause"), REFUSED)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(SenteiError, match=cause):
        read(tmp_path, content, label=("fault",))


@pytest.mark.parametrize(
    ("content", "layout", "values"),
    [
        ("a;b\n1.234;5\n", {"decimal": "point"}, [[1.234, 5]]),
        ("a;b\n1.234;5\n", {"decimal": "comma"}, [[1234, 5]]),
        ("0,1,2\n5,6,7\n", {"header": True}, [[5, 6, 7]]),
        ("0,1,2\n5,6,7\n", {"header": False}, [[0, 1, 2], [5, 6, 7]]),
        ("0,1,2,y\n5,6,7,1\n", {"drop": ("y",)}, [[5, 6, 7]]),
        ("day,b,a\nMon,2,1\n", {"columns": ("a", "b")}, [[1, 2]]),
        ("Mon,2,1\nTue,4,3\n", {"drop": ("1",)}, [[2, 1], [4, 3]]),
        ("level\n1.5\n2.5\n", {}, [[1.5], [2.5]]),
    ],
)
def test_the_options_settle_what_the_file_cannot(tmp_path, content, layout, values):
    assert read(tmp_path, content, **layout).values.tolist() == values


def test_labels_that_are_words_take_the_order_given(tmp_path):
    sheet = read(tmp_path, "x,y\n1,worn\n2,new\n", label=("y",), classes=("new", "worn"))
    np.testing.assert_array_equal(sheet.labels, [[1], [0]])


def test_an_oversized_file_is_refused_unread(tmp_path):
    with open(tmp_path / "big.csv", "wb") as file:
        file.truncate(spreadsheet.MOST_BYTES + 1)
    with pytest.raises(SenteiError, match="limit is 512 MiB"):
        read_sheet(tmp_path / "big.csv", Layout())
