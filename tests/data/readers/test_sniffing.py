"""A file is read as what it holds, whatever its extension, and plain text stays plain text."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from isotrain.data.readers.purpose import Purpose
from isotrain.data.sources import open_table
from isotrain.errors import InputError
from tests.support.tables import (
    CLASSIFIER,
    LANGUAGE_MODEL,
    PREDICTION,
    open_content,
    rows_of,
    write_files,
)

PAIRS = [("a fine film, really", "1"), ("it was so dull", "0"), ("not for me at all", "0")]
ROWS = [{"text": text, "label": label} for text, label in PAIRS]
NUMBERED = [{"column_1": text, "column_2": label} for text, label in PAIRS]
TAGGED = [
    {"tokens": ["Ann", "left", "Oslo"], "tags": ["B-PER", "O", "B-LOC"]},
    {"tokens": ["Go", "home"], "tags": ["O", "O"]},
]


def lines(form):
    return "".join(form.format(text, label) + "\n" for text, label in PAIRS)


SELF_DESCRIBING = {
    "tabs with a header": ("text\tlabel\n" + lines("{}\t{}"), ROWS),
    "commas with a header": ("text,label\n" + lines('"{}",{}'), ROWS),
    "json lines": ("".join(json.dumps(row) + "\n" for row in ROWS), ROWS),
    "json": (json.dumps(ROWS, indent=1), ROWS),
    "wrapped json": (json.dumps({"data": ROWS}), ROWS),
    "fasttext": (lines("__label__{1} {0}"), ROWS),
    "fasttext with the label last": (lines("{} __label__{}"), ROWS),
    "conll": ("Ann B-PER\nleft O\nOslo B-LOC\n\nGo O\nhome O\n", TAGGED),
    "conll with tabs": ("Ann\tB-PER\nleft\tO\nOslo\tB-LOC\n\nGo\tO\nhome\tO\n", TAGGED),
}
DOUBTFUL = {
    "tabs": (lines("{}\t{}"), NUMBERED),
    "commas": (lines('"{}",{}'), NUMBERED),
    "semicolons": (lines("{};{}"), NUMBERED),
    "parts of speech": (
        "Dogs NOUN\nbark VERB\n\nGo VERB\nhome ADV\n",
        [
            {"tokens": ["Dogs", "bark"], "tags": ["NOUN", "VERB"]},
            {"tokens": ["Go", "home"], "tags": ["VERB", "ADV"]},
        ],
    ),
}
PLAIN = {
    "prose": "Well, it rained.\nThen, at last, it stopped.\nWe left; they stayed.\n",
    "one comma a line": "Hello, my card is lost\nYes, that is right\nNo, send it today\n",
    "thousands": "I paid 1,000\nThey want 2,500\nIt was 1,000\n",
    "verse": "ANN:\nGood day, my lord.\n\nBOB:\nGood day, and welcome.\n",
    "short verse": "Cold wind\nDark night\n\nWarm fire\nGood friends\n",
    "indented": "\tIt was late.\n\tWe went home.\n\tIt rained.\n",
    "code": "def add(a,b):\n\treturn a+b\n\nprint(add(1,2))\nx = [1]\n",
    "braces": '{"a": 1} is an object.\nIt has one key.\n',
    "brackets": '["Hello," she said.]\nThe curtain falls.\n',
    "wiki": " = Title = \n \n It is a town , in the north . \n It has 1 @,@ 000 people . \n",
    "markdown table": "| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 2 |\n",
    "one tab": "A first line\nA second\tline\nA third line\n",
    "about fasttext": "Each line starts with __label__x and a space.\nThat is all.\n",
    "names of columns": "Question: what, then?\nAnswer, text\n",
    "a word a line": "text\nlabel\n\nword\n",
}


@pytest.mark.parametrize("name", ["a.txt", "a.data", "a.train", "a", "a.csv", "a.jsonl", "a.xlsx"])
@pytest.mark.parametrize("form", SELF_DESCRIBING)
def test_a_format_that_describes_itself_is_read_under_any_name(tmp_path, form, name):
    content, rows = SELF_DESCRIBING[form]
    for purpose in (CLASSIFIER, LANGUAGE_MODEL, PREDICTION):
        table = open_content(tmp_path / name, content, purpose=purpose)
        assert rows_of(table) == rows
        if name not in ("a.csv", "a.jsonl"):
            assert "--data-format" in table.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("form", DOUBTFUL | SELF_DESCRIBING)
def test_a_classifier_gets_the_columns_of_a_txt_file_from_windows(tmp_path, form, encoding):
    content, rows = (DOUBTFUL | SELF_DESCRIBING)[form]
    saved = content.replace("\n", "\r\n").encode(encoding)
    for purpose in (CLASSIFIER, PREDICTION):
        assert rows_of(open_content(tmp_path / "a.txt", saved, purpose=purpose)) == rows


@pytest.mark.parametrize("form", DOUBTFUL)
def test_a_language_model_keeps_the_lines_of_a_doubtful_file_and_is_told(tmp_path, form):
    table = open_content(tmp_path / "a.txt", DOUBTFUL[form][0])
    assert table.columns == ["text"]
    assert "though it looks like" in table.notes[0]


@pytest.mark.parametrize("purpose", [LANGUAGE_MODEL, PREDICTION], ids=["lm", "prediction"])
@pytest.mark.parametrize("form", PLAIN)
def test_plain_text_stays_plain_text(tmp_path, form, purpose):
    table = open_content(tmp_path / "a.txt", PLAIN[form], purpose=purpose)
    assert rows_of(table) == [{"text": line} for line in PLAIN[form].split("\n") if line.strip()]
    assert "--data-format" not in " ".join(table.notes)


@pytest.mark.parametrize("form", ["prose", "one comma a line", "thousands", "verse", "wiki"])
def test_a_classifier_makes_no_labels_out_of_punctuation(tmp_path, form):
    with pytest.raises(InputError, match="is plain text") as error:
        open_content(tmp_path / "a.txt", PLAIN[form], purpose=CLASSIFIER)
    assert "--label-column" not in str(error.value)


def test_a_broken_line_in_a_guessed_format_is_refused_by_its_number(tmp_path):
    for content in (lines("{}\t{}") + "no label\n", '{"a": 1}\n' * 3 + '{"a": \n'):
        with pytest.raises(InputError, match=r"line 4: .*because of its content"):
            open_content(tmp_path / "a.txt", content, purpose=CLASSIFIER)


def test_the_odd_table_in_a_corpus_is_text_too(tmp_path):
    write_files(tmp_path, {"a.txt": '{"a": 1}\n', "b.txt": "It rained.\n"})
    assert rows_of(open_table(tmp_path)) == [{"text": '{"a": 1}'}, {"text": "It rained."}]


def test_a_txt_file_stays_lines_for_code_that_parses_them_itself(tmp_path):
    table = open_content(tmp_path / "a.txt", '{"a": 1}\n', purpose=Purpose(has_options=False))
    assert rows_of(table) == [{"text": '{"a": 1}'}]


def test_a_table_of_fasttext_labels_keeps_its_cells(tmp_path):
    table = open_content(tmp_path / "a.tsv", lines("__label__{1}\t{0}"))
    assert rows_of(table)[0] == {"column_1": "__label__1", "column_2": PAIRS[0][0]}


def test_fasttext_keeps_every_label_of_a_line(tmp_path):
    content = "__label__a __label__b one\n__label__a two\n__label__b\tthree\nfour\n"
    rows = rows_of(open_content(tmp_path / "a.txt", content))
    assert [row["label"] for row in rows] == [["a", "b"], "a", "b", None]
    assert [row["text"] for row in rows] == ["one", "two", "three", "four"]


@pytest.mark.parametrize(
    ("content", "told"),
    [(PLAIN["verse"], True), ("and the line runs\n" * 9, True), ("A whole text.\n" * 9, False)],
)
def test_the_unit_is_named_if_the_text_runs_on_and_none_was_given(tmp_path, content, told):
    notes = open_content(tmp_path / "a.txt", content).notes
    assert [("--text-unit line" in note) for note in notes] == [True] * told
    assert open_content(tmp_path / "a.txt", content, text_unit="line").notes == []


def test_utf8_is_read_without_loading_chardet(tmp_path):
    write_files(tmp_path, {"a.csv": "text\ncafé\n"})
    code = (
        "import sys; from isotrain.data.sources import open_table; open_table(sys.argv[1]);"
        "print('chardet' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).strip() == b"False"


def test_lines_of_two_words_are_texts_to_a_model_that_tags_no_words(tmp_path):
    content = "lost card\nnew card\n\nstolen card\nbroken card\n"
    table = open_content(tmp_path / "a.txt", content, purpose=replace(PREDICTION, may_tag=False))
    assert rows_of(table) == [{"text": line} for line in content.split("\n") if line]
