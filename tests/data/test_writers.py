import csv
import datetime
import decimal
import errno
import json
from unittest import mock

import fsspec
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isotrain.config.reading import Reading
from isotrain.data.sources import open_table
from isotrain.data.writers import check_destination, open_writer
from isotrain.errors import InputError, RunError
from tests.support.tables import rows_of

ADDED = {"prediction": pa.string()}
TYPED = pa.table(
    {
        "id": pa.array([7], pa.int8()),
        "day": [datetime.date(2024, 1, 31)],
        "at": pa.array([1_000_000_001], pa.timestamp("ns", "UTC")),
        "price": [decimal.Decimal("1.50")],
        "raw": [b"\xff\x00"],
        "parts": [[{"é": float("nan")}]],
        "kind": pa.array(["a"]).dictionary_encode(),
        "pairs": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int32())),
        "nothing": pa.array([None], pa.float32()),
    }
)


def copy(source, destination, size=1, prediction="p"):
    table = open_table(source)
    with open_writer(str(destination), table, ADDED) as writer:
        for rows in table.batches(size):
            writer.write({"prediction": [prediction] * len(rows), **rows.columns})
        return writer.notes()


def test_csv_repeats_every_input_value_exactly(tmp_path):
    lines = ["id,Text ,label", "007,nan,NA", '1.0,"a,""b""\r\nc",=1+1', "01,,null"]
    (tmp_path / "in.csv").write_bytes("\n".join(lines).encode())
    copy(tmp_path / "in.csv", tmp_path / "new" / "out.csv")
    expected = f"{lines[0]},prediction\n" + "".join(f"{line},p\n" for line in lines[1:])
    assert (tmp_path / "new" / "out.csv").read_bytes() == expected.encode()


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-2+3", "@SUM(1)", " =1", "\n=1", "\tx", "-1", "a"]
)
def test_generated_text_cannot_become_a_formula(tmp_path, text):
    copy([text], tmp_path / "out.csv", prediction=text)
    with (tmp_path / "out.csv").open(newline="") as stream:
        assert list(csv.reader(stream))[1] == [text, text if text in ("-1", "a") else "'" + text]


def test_parquet_keeps_its_types_and_text_formats_spell_them(tmp_path):
    pq.write_table(TYPED, tmp_path / "in.parquet")
    for extension in ("parquet", "jsonl", "csv"):
        copy(tmp_path / "in.parquet", tmp_path / f"out.{extension}")
    before = pq.read_table(tmp_path / "in.parquet")
    after = pq.read_table(tmp_path / "out.parquet").drop_columns("prediction")
    assert after.schema == before.schema
    assert repr(after.to_pylist()) == repr(before.to_pylist())
    at = "1970-01-01T00:00:01.000000001+00:00"
    assert list(json.loads((tmp_path / "out.jsonl").read_bytes()).values()) == [
        *(7, "2024-01-31", at, "1.50", "/wA=", [{"é": None}], "a", [["k", 1]], None, "p")
    ]
    assert list(rows_of(open_table(tmp_path / "out.csv"))[0].values()) == [
        *("7", "2024-01-31", at, "1.50", "/wA=", '[{"é": null}]', "a", '[["k", 1]]', "", "p")
    ]


def test_parquet_copes_with_types_that_show_late_or_vary(tmp_path):
    early = {"late": None, "wider": 1, "mixed": 1, "long": 2**60 + 1, "object": {"a": 1}, "no": {}}
    late = {"late": [1], "wider": 0.5, "mixed": "x", "long": 0.5, "object": {"b": "c"}, "no": {}}
    copy([early] * 1024 + [late], tmp_path / "out.parquet", size=500)
    first, *_, last = pq.read_table(tmp_path / "out.parquet").drop_columns("prediction").to_pylist()
    assert list(first.values()) == [None, 1.0, "1", str(2**60 + 1), {"a": 1, "b": None}, "{}"]
    assert list(last.values()) == [[1], 0.5, "x", "0.5", {"a": None, "b": "c"}, "{}"]


def test_a_dash_writes_json_lines_to_stdout(capsys):
    copy(["é\ud83d\u2028"], "-")
    (line,) = capsys.readouterr().out.splitlines()
    assert json.loads(line) == {"text": "é\ud83d\u2028", "prediction": "p"}


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl.gz", "out.parquet"])
@pytest.mark.parametrize("remote", [False, True])
def test_the_file_is_replaced_only_by_a_whole_one(tmp_path, name, remote):
    destination = f"{'memory://' * remote}{tmp_path}/{name}"
    filesystem, path = fsspec.core.url_to_fs(destination)
    filesystem.pipe_file(path, b"older")

    def interrupted():
        with open_writer(destination, open_table(["a"]), {}) as writer:
            writer.write({"text": ["a"]})
            assert filesystem.cat_file(path) == b"older"
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert filesystem.cat_file(path) == b"older"
    copy(["a"], destination)
    assert rows_of(open_table(destination)) == [{"text": "a", "prediction": "p"}]
    assert filesystem.ls(str(tmp_path), detail=False) == [path]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.xls", "which format"),
        ("out.parquet.gz", "which format"),
        ("folder.csv", "is a folder"),
        ("file/out.csv", "Can't write"),
    ],
)
def test_a_bad_destination_is_refused_early(tmp_path, name, message):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        check_destination(str(tmp_path / name))


def test_an_added_column_never_replaces_an_input_column(tmp_path):
    with pytest.raises(InputError, match="already has a column 'prediction'"):
        copy([{"prediction": "mine"}], tmp_path / "out.csv")


def test_a_full_disk_is_named_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(RunError, match=r"out\.csv: No space left"):
        copy([{"text": "a"}], tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == []


def test_formulas_in_a_csv_are_counted_in_notes(tmp_path):
    rows = [{"text": text} for text in ("-1e-05", "=A1", "fine", "@B2")]
    marked, copied = copy(rows, tmp_path / "out.tsv", prediction="=1+1")
    assert marked.startswith("4 predictions that could run as a formula (first: '=1+1')")
    assert copied.startswith("2 input cells that could run as a formula (first: '=A1')")
    assert copy(["fine"], tmp_path / "out.csv", prediction="-") == []


def test_a_workbook_holds_every_cell_as_text(tmp_path):
    values = ["=1+1", "007", "#N/A", " a\r\nb\x07", "_x000A_", "x" * 32_767, 2.5]
    copy([{"=name": value} for value in values], tmp_path / "out.xlsx", prediction="=2+2")
    cells = [cell for row in openpyxl.load_workbook(tmp_path / "out.xlsx").active for cell in row]
    assert {(cell.data_type, cell.number_format) for cell in cells} == {("s", "@")}
    assert rows_of(open_table(tmp_path / "out.xlsx", Reading(header_row=1))) == [
        {"=name": str(value), "prediction": "=2+2"} for value in values
    ]


@pytest.mark.parametrize(
    ("rows", "prediction", "message"),
    [
        (["a", "x" * 32_768], "p", "row 2: a cell is longer than the 32,767"),
        (["a"], "x" * 32_768, "Row 1 of the output: a cell is longer"),
        (["a"] * 4, "p", "row 4: a sheet holds only 3 rows"),
        ([dict.fromkeys(map(str, range(16_384)), "a")], "p", "16,385 columns"),
    ],
    ids=["input cell", "predicted cell", "rows", "columns"],
)
def test_what_a_sheet_cannot_hold_is_refused(tmp_path, monkeypatch, rows, prediction, message):
    monkeypatch.setattr("isotrain.data.writers.xlsx.MAX_ROWS", 3)
    with pytest.raises(InputError, match=message):
        copy(rows, tmp_path / "out.xlsx", prediction=prediction)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [1, 4, 20])
def test_every_row_of_a_wide_parquet_file_is_read_once(tmp_path, size):
    table = pa.table({f"c.{column}": range(column, column + 10) for column in range(300)})
    pq.write_table(table, tmp_path / "wide.parquet", row_group_size=3)
    assert rows_of(open_table(tmp_path / "wide.parquet"), size) == table.to_pylist()
