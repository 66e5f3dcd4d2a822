import io
import json

import fsspec
import pytest
from fsspec.compression import compr

from isotrain.data.sources import open_table
from isotrain.errors import InputError
from tests.support.tables import open_content, rows_of

EXTENSIONS = {"gzip": "gz", "bz2": "bz2", "xz": "xz", "zstd": "zst"}
ROWS = [{"text": f"café {number}"} for number in range(40)]
each_codec = pytest.mark.parametrize("codec", EXTENSIONS)


def packed(codec, rows):
    with compr[codec](buffer := io.BytesIO(), mode="wb") as stream:
        stream.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return buffer.getvalue()


@each_codec
def test_an_archive_is_read_as_a_file_folder_pattern_or_url(tmp_path, codec):
    name, content = f"rows.jsonl.{EXTENSIONS[codec]}", packed(codec, ROWS)
    (tmp_path / name).write_bytes(content)
    fsspec.filesystem("memory").pipe_file(f"{tmp_path}/{name}", content)
    for folder in (tmp_path, f"memory://{tmp_path}"):
        for source in (f"{folder}/{name}", folder, f"{folder}/rows.*"):
            assert rows_of(open_table(source)) == ROWS


@each_codec
def test_joined_archives_are_read_to_the_end_whatever_their_name(tmp_path, codec):
    content = packed(codec, ROWS[:9]) + packed(codec, []) + packed(codec, ROWS[9:])
    assert rows_of(open_content(tmp_path / "a.jsonl", content)) == ROWS


def test_zstd_may_start_with_a_skippable_frame(tmp_path):
    content = b"\x50\x2a\x4d\x18\x04\0\0\0size" + packed("zstd", ROWS)
    assert rows_of(open_content(tmp_path / "a.jsonl.zst", content)) == ROWS


@each_codec
def test_a_truncated_archive_never_gives_fewer_rows(tmp_path, codec):
    first, second = packed(codec, ROWS[:20]), packed(codec, ROWS[20:])
    for length in {*range(10, len(first + second))} - {len(first)}:
        with pytest.raises(InputError, match="cut short or damaged"):
            open_content(tmp_path / "a.jsonl", (first + second)[:length])


@each_codec
def test_a_damaged_second_stream_is_not_taken_for_the_end(tmp_path, codec):
    content = packed(codec, ROWS) + b"\xee" + packed(codec, ROWS)[1:]
    with pytest.raises(InputError, match="cut short or damaged"):
        open_content(tmp_path / "a.jsonl", content)


def test_an_archive_beside_its_unpacked_copy_is_skipped(tmp_path):
    (tmp_path / "a.jsonl.zst").write_bytes(packed("zstd", ROWS[:1]))
    (tmp_path / "a.jsonl").write_text(json.dumps(ROWS[0]))
    table = open_table(tmp_path)
    assert rows_of(table) == ROWS[:1]
    assert "skipped 1 file: 'a.jsonl.zst'" in table.notes[0]
