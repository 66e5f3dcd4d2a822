"""Rows written by another library, or by isotrain, read back the same."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain.config.reading import Reading
from isotrain.data.sources import open_table
from isotrain.data.writers import open_writer
from isotrain.errors import InputError
from tests.support.tables import open_content, rows_of

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
pieces = [*"ab1 ,;|\t\"'\\\n\r\x00\u2028\ufeffé語😀", "NA", "01", '""', ", "]
texts = st.lists(st.sampled_from(pieces), max_size=6).map("".join)
grids = st.lists(
    st.fixed_dictionaries({"text": texts, "label": texts}).filter(
        lambda row: "".join(row.values()).strip()
    ),
    min_size=1,
    max_size=6,
)
nested = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
records = st.lists(st.fixed_dictionaries({"text": texts, "value": nested}), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("round-trips")


@seeded
@given(
    grids,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_standard_csv_is_read_right_or_the_named_option_makes_it_so(
    folder, rows, delimiter, quoting, encoding
):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    content = text.getvalue().encode(encoding)
    try:
        table = open_content(folder / "a.csv", content)
    except InputError as error:
        if "--quoting standard" not in str(error):
            raise
        table = open_content(folder / "a.csv", content, quoting="standard")
    assert rows_of(table) == rows


@seeded
@given(records, st.booleans(), st.sampled_from([None, 1]), st.booleans())
def test_json_is_read_right(folder, rows, as_array, indent, escaped):
    values = [rows] if as_array else rows
    content = "\n".join(json.dumps(value, indent=indent, ensure_ascii=escaped) for value in values)
    assert rows_of(open_content(folder / "a.jsonl", content)) == rows


@seeded
@given(grids, st.sampled_from(["csv", "tsv.gz", "jsonl", "parquet"]), st.integers(1, 4))
def test_what_is_written_reads_back(folder, rows, extension, size):
    table = open_table(rows)
    with open_writer(path := str(folder / f"b.{extension}"), table, {}) as writer:
        for batch in table.batches(size):
            writer.write(batch.columns)
    assert rows_of(open_table(path, Reading(quoting="standard")), size) == rows


@seeded
@given(records)
def test_any_json_values_can_be_written_as_parquet(folder, rows):
    table = open_table(rows)
    with open_writer(path := str(folder / "c.parquet"), table, {}) as writer:
        for batch in table.batches(1):
            writer.write(batch.columns)
    assert [row["text"] for row in rows_of(open_table(path))] == [row["text"] for row in rows]


@seeded
@given(texts | st.binary(max_size=30), texts, st.sampled_from(["csv", "tsv", "json", "conll"]))
def test_any_content_is_read_or_refused_but_never_crashes(folder, start, rest, extension):
    content = (start if isinstance(start, bytes) else start.encode()) + rest.encode() * 2
    try:
        table = open_content(folder / f"d.{extension}", content)
    except InputError:
        return
    assert all(list(row) == table.columns for row in rows_of(table))
