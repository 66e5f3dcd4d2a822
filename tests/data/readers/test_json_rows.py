import json

import pytest

from isotrain.data.readers import base, json_stream
from isotrain.errors import InputError
from tests.support.tables import open_content, rows_of

ROWS = [{"text": "a\u2028b\nc", "label": 1}, {"text": "null", "label": 1.5e-7}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
FORMS = {
    "lines": "\n".join(LINES),
    "bom and crlf": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
    "joined files": "\n\ufeff".join(LINES),
    "commas": ",\n".join(LINES),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped": json.dumps({"version": 12345, "tags": ["a"], "data": ROWS, "more": {"a": 1}}),
}


@pytest.mark.parametrize("block", [1, 7, 1 << 18])
@pytest.mark.parametrize("form", FORMS)
def test_every_layout_gives_the_same_rows_wherever_reads_are_cut(
    tmp_path, monkeypatch, form, block
):
    monkeypatch.setattr(json_stream, "_BLOCK", block)
    assert rows_of(open_content(tmp_path / "a.json", FORMS[form])) == ROWS


def test_a_field_that_first_appears_in_the_last_row_is_a_column(tmp_path):
    filler = json.dumps({"text": "x" * 300, "hint": None}) + "\n"
    table = open_content(tmp_path / "a.jsonl", filler * 10_000 + '{"hint": "h", "new": [1]}')
    assert table.columns == ["text", "hint", "new"]
    first, *_, last = rows_of(table, 1000)
    assert first["new"] is None
    assert last == {"text": None, "hint": "h", "new": [1]}


def test_one_conversation_is_a_row_and_not_a_wrapper(tmp_path):
    row = {"messages": [{"role": "user", "content": "hi"}]}
    assert rows_of(open_content(tmp_path / "a.json", json.dumps(row))) == [row]


def test_a_list_of_strings_is_a_text_column(tmp_path):
    assert rows_of(open_content(tmp_path / "a.json", '["a", "b"]')) == [{"text": t} for t in "ab"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n\n{"a": 2\n{"a": 3}\n', "line 3: this is not valid JSON"),
        ('{"a": 1}\n{"a": "cut', "line 2: this is not valid JSON"),
        ('[{"a": 1},\n{"a": 2}', "line 2: .*ends too soon"),
        ('[{"a": 1},', "ends too soon"),
        ('{"a": 1}\n{"a": 1, "a": 2}', "line 2: the key 'a' appears twice"),
        ('{"a": 1}\n[1]', "line 2: found .1. where a row should be"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: more follows"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', "several lists of rows"),
        ('{"text": {"0": "a"}, "label": {"0": 1}}', 'orient="records"'),
        ('{"a": ' + "[" * 101 + "]" * 101 + "}", "nested deeper"),
        ('{"a": ' + "[" * 100_000, "nested deeper"),
        ('{"a": "' + "x" * 1_000_000, "longer than the limit"),
        ("[]", "is empty"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_refused_by_line(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(base, "MAX_ROW_CHARACTERS", 500_000)
    with pytest.raises(InputError, match=message):
        open_content(tmp_path / "a.json", content)
