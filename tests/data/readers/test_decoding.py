import codecs
import tracemalloc

import pytest

from isotrain.data.sources import open_table
from isotrain.errors import InputError
from tests.support.tables import open_content, rows_of

FILLER = "Why has my card not arrived yet?\n" * 10_000
RUSSIAN = "Это очень хороший фильм и мне он понравился больше всех"


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: open_content(tmp_path / "a.txt", content, **options)


def texts(table):
    return [row["text"] for row in rows_of(table, 1000)]


@pytest.mark.parametrize("before", ["", FILLER], ids=["short", "late"])
@pytest.mark.parametrize(
    "text",
    [
        *("é", "😀", "語", "a", "1+AB-2", "+ZeVnLIqe- is Base64", "+/v8-a", "~{<:Ky2;S{#,~}"),
        *("\x1b[31mred\x1b[0m", "\x1b$B$3$s\x1b(B", "a NUL\0 inside", "\x01\x02", "ID3 é", "MZ"),
        *('<meta charset="koi8-r"> é', "# coding: cp1251 é", "C:\\data ~ é"),
    ],
)
def test_valid_utf8_is_read_as_utf8_without_a_note(read, before, text):
    table = read(before + text + "\n")
    assert texts(table)[-1] == text
    assert table.notes == []


@pytest.mark.parametrize("before", ["", FILLER], ids=["short", "late"])
@pytest.mark.parametrize(
    ("encoding", "text", "word"),
    [
        ("cp1252", "We met at the café today", "café"),
        ("cp1252", "I was charged £20 \u2013 why?", "£20"),
        ("cp1251", RUSSIAN, "Это"),
        ("koi8-r", RUSSIAN, "Это"),
        ("cp932", "この映画はとても面白かった", "この映画はとても面白かった"),
    ],
)
def test_a_code_page_is_detected_and_named_in_a_note(read, before, encoding, text, word):
    table = read((before + f"{text}\n" * 3).encode(encoding))
    assert texts(table)[-1] == text
    (note,) = table.notes
    assert f"read as {encoding}, which gives {word!r}" in note
    assert "--encoding" in note


@pytest.mark.parametrize(
    "lines",
    [
        ["mañana"],
        ["I said résumé to them"],
        ["Il pacco non è arrivato", "qualità", "più di uno"] * 100,
        ["José", "Müller", "Zoë", "François", "Björk"] * 60,
    ],
    ids=["spanish", "english", "italian", "names"],
)
def test_windows_1252_wins_a_near_tie(read, lines):
    assert texts(read("\n".join(lines).encode("cp1252"))) == lines


@pytest.mark.parametrize("before", ["", FILLER], ids=["short", "late"])
@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1250", "příliš"), ("gb18030", "你好"), ("cp1252", "5 µg")]
)
def test_a_doubtful_guess_is_refused(read, before, encoding, text):
    with pytest.raises(InputError, match=r"no telling which encoding.*may be.*--encoding"):
        read(f"{before}{text}\n".encode(encoding))


@pytest.mark.parametrize("text", ["café", RUSSIAN, "很好看 😀"])
def test_one_bad_byte_does_not_turn_a_utf8_file_into_a_code_page(read, text):
    with pytest.raises(InputError, match=r"line 51: this is not (UTF|utf)-8.*--encoding"):
        read(f"{text}\n".encode() * 50 + b"cut \xf0\x9f\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrides_the_option(read, encoding):
    assert texts(read("café\n".encode(encoding), encoding="cp1252")) == ["café"]


def test_the_fingerprint_covers_the_encoding(read):
    content = "We met at the café today\n".encode("cp1252")
    assert read(content).fingerprint() == read(content, encoding="windows-1252").fingerprint()
    assert read(content).fingerprint() != read(content, encoding="cp1251").fingerprint()


def test_a_large_file_is_detected_in_bounded_memory_and_checked_to_the_end(read, tmp_path):
    content = f"{RUSSIAN * 10}\n".encode() * 10_000
    read(content)
    tracemalloc.start()
    try:
        open_table(tmp_path / "a.txt")
        assert tracemalloc.get_traced_memory()[1] < len(content) / 5
    finally:
        tracemalloc.stop()
    with pytest.raises(InputError, match=r"line 10001: this is not utf-8.*--encoding"):
        read(codecs.BOM_UTF8 + content + b"caf\xe9\n")
