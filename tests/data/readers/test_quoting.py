import csv
import io

import pytest

from isotrain.errors import InputError
from tests.support.tables import CLASSIFIER, open_content, rows_of

TEXTS = ["one thing; and, another", "it's 'here'", 'say "hi", ok', "C:\\data\\", "plain", '5"']
STYLES = {
    "single": {"quotechar": "'"},
    "single, every cell": {"quotechar": "'", "quoting": csv.QUOTE_ALL},
    "backslash": {"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_ALL},
    "single with backslash": {
        "quotechar": "'",
        "escapechar": "\\",
        "doublequote": False,
        "quoting": csv.QUOTE_ALL,
    },
}


def cells(table):
    return [list(row.values()) for row in rows_of(table, 1000)]


@pytest.mark.parametrize("before", [0, 600], ids=["early", "late"])
@pytest.mark.parametrize("delimiter", ";,\t")
@pytest.mark.parametrize("style", STYLES)
def test_other_quoting_is_detected(tmp_path, style, delimiter, before):
    rows = [["news", text] for text in ["an early row"] * before + TEXTS + ["a\tb"]]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, **STYLES[style])
    writer.writerows([["label", "text"], *rows])
    table = open_content(tmp_path / "a.csv", text.getvalue())
    assert cells(table) == rows
    assert "--quoting" in table.notes[-1]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("plain", [0, 3])
def test_single_quotes_hold_a_delimiter_in_a_file_without_a_header(tmp_path, name, plain):
    content = "news;'one thing; and another'\nsport;'it''s over; we won'\nnews;'a; b'\n"
    content += "news;Yes, it rained, and more\n" * plain
    assert cells(open_content(tmp_path / name, content, purpose=CLASSIFIER))[:2] == [
        ["news", "one thing; and another"],
        ["sport", "it's over; we won"],
    ]


def test_a_backslash_that_escapes_nothing_is_kept(tmp_path):
    content = 'text,label\n"a \\"b\\", c\nd",x\n"C:\\data",y\n'
    assert cells(open_content(tmp_path / "a.csv", content)) == [
        ['a "b", c\nd', "x"],
        ["C:\\data", "y"],
    ]


@pytest.mark.parametrize(
    "texts",
    [
        ["'Tis the season", "the dogs'", "it's fine"],
        ["'Hello'", "plain"],
        ["'Hello'", "'Goodbye'"],
        ["'' a fine film ''", "`` so dull ''", "''"],
        ["'it''s'", "it's"],
        ["'a, b'", "C:\\"],
    ],
)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_apostrophes_and_backslashes_in_standard_csv_are_text(tmp_path, texts, quoting):
    rows = [[text, "'x"] for text in texts]
    csv.writer(text := io.StringIO(), quoting=quoting).writerows([["text", "label"], *rows])
    table = open_content(tmp_path / "a.csv", text.getvalue())
    assert (cells(table), table.notes) == (rows, [])


def test_one_flawed_line_does_not_hide_the_single_quotes_of_the_others(tmp_path):
    good = "label;text\n" + "news;'a; b' \n" * 20
    assert cells(open_content(tmp_path / "a.csv", good + "news;'Tis so\n"))[-2:] == [
        ["news", "a; b"],
        ["news", "'Tis so"],
    ]
    with pytest.raises(InputError, match="line 22: found 3 cells"):
        open_content(tmp_path / "a.csv", good + "news;a;b\n")


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_stray_double_quote_does_not_turn_speech_into_a_quoted_cell(tmp_path, delimiter):
    rows = [['"Hi" she said', "x"], ["'Hello'", "y"]]
    content = "".join(delimiter.join(row) + "\n" for row in [["text", "label"], *rows])
    assert cells(open_content(tmp_path / "a.csv", content)) == rows
