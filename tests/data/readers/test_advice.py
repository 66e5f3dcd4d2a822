"""Each option that a reader's message suggests gives the right rows when it is followed."""

import re
from dataclasses import dataclass, field

import pytest

from isotrain.config.reading import Reading
from isotrain.data.readers import base
from isotrain.data.readers.purpose import Purpose
from isotrain.data.sources import open_table
from isotrain.errors import InputError
from tests.support.tables import (
    CLASSIFIER,
    LANGUAGE_MODEL,
    PREDICTION,
    rows_of,
    save_workbook,
    write_files,
)

_VALUE = r"\d+|none|standard|single|backslash|line|paragraph|file|all|train|test|text|[ct]sv|conll"


@dataclass
class Case:
    files: dict
    advice: str
    """The option and its value as the message has them, or the option if the user picks a value."""
    first_column: list
    value: str | None = None
    purpose: Purpose = LANGUAGE_MODEL
    options: dict = field(default_factory=dict)


def one(name, content, *arguments, **keywords):
    return Case({name: content}, *arguments, **keywords)


def tables(*names):
    return {name: f"text\n{name}\n" for name in names}


PAIRED = 'text,label\nfine,x\n"opens,x\nends",x\n'
DAYS = [f"Day {n} was fine." for n in range(4)]
ASKING = "What did you think of us?,Mood\n" + "".join(f"{day},glad\n" for day in DAYS)
VERSE = "a\nb\n\nc\n"
CASES = {
    "paired strays": one("a.csv", PAIRED, "--quoting none", ["fine", '"opens', 'ends"']),
    "cell over lines": one("a.csv", PAIRED, "--quoting standard", ["fine", "opens,x\nends"]),
    "single-quoted cell over lines": one(
        "a.csv",
        PAIRED.replace('"', "'") + "'a,b',x\n",
        "--quoting single",
        ["fine", "opens,x\nends", "a,b"],
    ),
    "unclosed quote": one(
        "a.csv", 'text,label\n"a,x\n', "--quoting none", ['"a'], options={"quoting": "standard"}
    ),
    "quoted speech": one(
        "a.csv", "'a b c d',x\n'e f g h',x\n", "--quoting standard", ["'a b c d'", "'e f g h'"]
    ),
    "not an escape": one("a.tsv", 'text\tlabel\n"a \\"b"\tx\n', "--quoting none", ['"a \\"b"']),
    "two delimiters": one("a.csv", "a,b;c\nd,e;f\n", "--delimiter", ["d,e"], ";"),
    "one column": one(
        "a.csv", "text:label\na, b:x\nc:y\nd:x\ne:x\n", "--delimiter", ["a, b", *"cde"], ":"
    ),
    "ragged row": one(
        "a.csv", "text,x:label\na,b,c:x\nd,e:y\n", "--delimiter", ["a,b,c", "d,e"], ":"
    ),
    "doubtful header": one("a.csv", ASKING, "--header-row 1", DAYS),
    "doubtful first row": one("a.csv", ASKING, "--header-row 0", [ASKING.split(",")[0], *DAYS]),
    "header taken for data": one("a.csv", "a,2024\nb,1\n", "--header-row 1", ["b"]),
    "data taken for a header": one("a.csv", "a,b\nc,d\n", "--header-row 0", ["a", "c"]),
    "header taken for a title": one("a.csv", "Kind,\ntext,label\n", "--header-row", ["text"], "1"),
    "empty header row": one(
        "a.csv", "\ntext\na\n", "--header-row", ["a"], "2", options={"header_row": 1}
    ),
    "header below the end": one(
        "a.csv", "text\na\n", "--header-row", ["a"], "1", options={"header_row": 9}
    ),
    "unknown encoding": one(
        "a.txt", "příliš\n".encode("cp1250"), "--encoding", ["příliš"], "cp1250"
    ),
    "guessed encoding": one(
        "a.txt",
        "We met at the café\n".encode("cp1252"),
        "--encoding",
        ["We met at the cafй"],
        "cp1251",
    ),
    "wrong encoding": one(
        "a.txt", b"caf\xe9\n", "--encoding", ["café"], "cp1252", options={"encoding": "utf-8"}
    ),
    "mixed encodings": one(
        "a.txt", b"\xc3\xa9\nthe caf\xe9\n", "--encoding", ["Ã©", "the café"], "cp1252"
    ),
    "taken for utf-16": one(
        "a.txt", b"a\0b\0c\0 \0" * 9, "--encoding", ["a\0b\0c\0 \0" * 9], "utf-8"
    ),
    "lines": one("a.txt", VERSE, "--text-unit paragraph", ["a\nb", "c"]),
    "lines of one text": one("a.txt", VERSE, "--text-unit file", [VERSE]),
    "long file": one(
        "a.txt", "abc\n" * 300, "--text-unit line", ["abc"] * 300, options={"text_unit": "file"}
    ),
    "long quoted cell": one(
        "a.csv", 'text\n"a\n' + "bcd\n" * 300, "--quoting none", ['"a', *["bcd"] * 300]
    ),
    "tabs for a language model": one(
        "a.txt", "a b\t1\nc d\t0\n", "--data-format tsv", ["a b", "c d"]
    ),
    "commas for a language model": one(
        "a.txt", "a b,1\nc d,0\n", "--data-format csv", ["a b", "c d"]
    ),
    "tags for a language model": one(
        "a.txt", "a N\nb V\n\nc N\nd V\n", "--data-format conll", [["a", "b"], ["c", "d"]]
    ),
    "text taken for json": one("a.txt", '{"a": 1}\n', "--data-format text", ['{"a": 1}']),
    "text taken for broken json": one("a", '{"a": 1\n', "--data-format text", ['{"a": 1']),
    "text taken for a table": one(
        "a.txt",
        "a\tb\nc\td\ne\tb\n",
        "--data-format text",
        ["a\tb", "c\td", "e\tb"],
        purpose=PREDICTION,
    ),
    "csv taken for json": one("a.csv", '{"a": 1}\n{"a": 2}\n', "--data-format csv", ['{"a": 2}']),
    "no extension": one("a", "text\na\n", "--data-format", ["a"], "csv"),
    "unusual delimiter": one(
        "a.txt",
        "it rose@up\nit fell@down\nit grew@up\n",
        "--delimiter",
        ["it rose", "it fell", "it grew"],
        "@",
        CLASSIFIER,
    ),
    "unusual names": Case({"d/a.py": "x = 1\n"}, "--data-format", ["x = 1"], "text"),
    "books and their index": Case(
        {f"d/{n}.txt": f"{day}\n" * 9 for n, day in enumerate(DAYS)}
        | {"d/index.csv": "file,title\n0.txt,The first day\n"},
        "--data-format text",
        [day for day in DAYS for _ in range(9)],
    ),
    "two formats": Case(
        tables("d/a.csv") | {"d/a.jsonl": '{"text": "a"}'}, "--data-format csv", ["d/a.csv"]
    ),
    "every split": Case(
        tables("d/test.csv", "d/train.csv"), "--train-split all", ["d/test.csv", "d/train.csv"]
    ),
    "doubtful test file": Case(
        tables("d/a.csv", "d/blood_test.csv"), "--train-split train", ["d/a.csv"]
    ),
    "doubtful training file": Case(
        tables("d/a.csv", "d/blood_test.csv"), "--train-split all", ["d/a.csv", "d/blood_test.csv"]
    ),
    "only a test file": Case(tables("d/test.csv", "d/a.zip"), "--train-split test", ["d/test.csv"]),
    "no training split": Case(
        tables("d/dev.csv", "d/test.csv"), "--train-split", ["d/dev.csv"], "validation"
    ),
    "a file a class": Case(
        {"d/x/a.txt": "a\nb\n", "d/y/a.txt": "c\n"},
        "--text-unit line",
        [*"abc"],
        purpose=CLASSIFIER,
    ),
}


def message_of(source, options, purpose):
    try:
        return " ".join(open_table(source, Reading(**options), purpose=purpose).notes)
    except InputError as error:
        return str(error)


def follow(source, case):
    """Take the option from the message, and return the first column that it gives."""
    message = message_of(source, case.options, case.purpose)
    suggested = re.findall(rf"(--[a-z-]+)(?: ({_VALUE})\b)?", message)
    flag, value = next(pair for pair in suggested if " ".join(pair).strip() == case.advice)
    options = case.options | {flag[2:].replace("-", "_"): value or case.value}
    split = options.pop("train_split", None)
    table = open_table(source, Reading(**options), split=split, purpose=case.purpose)
    return [next(iter(row.values())) for row in rows_of(table)]


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_gives_the_right_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(base, "MAX_ROW_CHARACTERS", 1000)
    case = CASES[name]
    source = write_files(tmp_path, case.files) / next(iter(case.files)).split("/")[0]
    assert follow(source, case) == case.first_column


@pytest.mark.parametrize(
    ("first", "options"),
    [
        ([["text", "label"], ["a", "x"]], {}),
        ([["text", "label"], ["a", "x"]], {"sheet": "third"}),
        ([], {"sheet": "one"}),
        ([["Notes"]], {}),
    ],
    ids=["two tables", "no such sheet", "empty sheet", "notes"],
)
def test_following_the_advice_on_sheets(tmp_path, first, options):
    save_workbook(tmp_path / "a.xlsx", one=first, two=[["text", "label"], ["b", "y"]])
    case = Case({}, "--sheet", ["b"], "two", options=options)
    assert follow(tmp_path / "a.xlsx", case) == case.first_column


@pytest.mark.parametrize(
    ("content", "useless"),
    [
        (b"\xef\xbb\xbftext\ncaf\xe9\n", "Give the file's --encoding"),
        (
            "Reviews\nit was a fine day,1\nit was a dull day,0\nit was a wet day,0\n",
            "--header-row 0",
        ),
    ],
    ids=["byte-order mark", "title and no header"],
)
def test_an_option_that_cannot_help_is_not_suggested(tmp_path, content, useless):
    with pytest.raises(InputError) as error:
        open_table(write_files(tmp_path, {"a.csv": content}) / "a.csv")
    assert useless not in str(error.value)


@pytest.mark.parametrize(
    ("options", "split", "option"),
    [
        ({"data_format": "text"}, None, "--data-format"),
        ({"data_format": "class-folders"}, None, "--data-format"),
        ({}, "train", "--train-split"),
    ],
)
@pytest.mark.parametrize("source", ["", "a.txt"])
def test_following_the_advice_to_remove_an_option(tmp_path, source, options, split, option):
    path = write_files(tmp_path, {"a.txt": "text\tlabel\na\tx\n"}) / source
    with pytest.raises(InputError, match=f"Remove {option}"):
        open_table(path, Reading(**options), split=split, purpose=CLASSIFIER)
    assert rows_of(open_table(path, purpose=CLASSIFIER)) == [{"text": "a", "label": "x"}]


def test_a_classifier_is_not_advised_to_read_a_broken_table_as_text(tmp_path):
    path = write_files(tmp_path, {"a.txt": "a b\t1\nc d\t0\ne f\n"}) / "a.txt"
    message = message_of(path, {}, CLASSIFIER)
    assert "line 3" in message
    assert "--data-format" not in message


def test_a_delimiter_that_cannot_help_is_not_suggested(tmp_path):
    content = "1 a fine film it is\n0 a bad film\n1 good\n0 no good at all\n"
    path = write_files(tmp_path, {"a.txt": content}) / "a.txt"
    assert "other than a space" in message_of(path, {}, CLASSIFIER)
    message = message_of(path, {"delimiter": " "}, CLASSIFIER)
    assert "' ' does not split" in message
    assert "--delimiter" not in message


@pytest.mark.parametrize("options", [{}, {"data_format": "text"}])
def test_a_file_for_each_class_is_read_once_it_is_in_a_folder_of_its_own(tmp_path, options):
    files = {"films.neg": "so dull\n", "films.pos": "fine\ngood\n"}
    message = message_of(write_files(tmp_path / "a", files), options, CLASSIFIER)
    assert re.search("one folder for each class.*--text-unit line", message)
    write_files(tmp_path / "b", {f"{name[-3:]}/a.txt": text for name, text in files.items()})
    table = open_table(tmp_path / "b", Reading(text_unit="line"), purpose=CLASSIFIER)
    assert [row["label"] for row in rows_of(table)] == ["neg", "pos", "pos"]
