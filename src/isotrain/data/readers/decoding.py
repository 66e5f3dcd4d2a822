"""From the bytes of a text file to its lines."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from isotrain.data.readers import base
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.errors import InputError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LEGACY_ENCODINGS = (
    "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 cp950 "
    "gb18030 euc_jp koi8_r mac_roman"
)
_SAMPLE_BYTES = 200_000
# How other code pages look when read as Windows-1252: long runs of accents, signs inside words,
# and letters that Western languages don't use or don't use together.
_ACCENT_RUN = re.compile(r"[\xc0-\xff]{4,}|[^\x00-\x7f\xa0]{6,}")
_NOT_WESTERN = re.compile(
    r"[^\W\d][\u201a\u0192\u2020\u2021\u02c6\u2030\u2039\xb3\xb9\xbc\xbe\xbf\xb6\xb1\xa5\xa7][^\W\d]"
    r"|[a-z][\u017d\u0160\u0178\xc0-\xd6\xd8-\xdd]|[\xf0\xfd\xfe]|\xec[a-z]|\xf8[\xed\xe1]"
)


class TextFile:
    """A file and the encoding it was found to have."""

    def __init__(self, table: FileTable, encoding: str | None) -> None:
        self.file = table.file
        self.name = table.name
        head = self.file.head(4096)
        marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
        self.encoding = codecs.lookup(marked or encoding or self._detect(head, table)).name
        table.decisions["encoding"] = self.encoding

    @contextmanager
    def open(self, newline: str | None) -> Iterator[io.TextIOWrapper]:
        try:
            with self._open(self.encoding, newline, "strict") as stream:
                yield stream
        except UnicodeError:
            raise InputError(
                f"{self.name}, line {self._first_bad_line(self.encoding)}: this is not "
                f"{self.encoding} text. Give the file's --encoding, or save it as UTF-8."
            ) from None

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Lines with their ends. Only CR and LF end a line: U+2028 and form feeds are text."""
        limit = base.MAX_ROW_CHARACTERS
        with self.open(newline) as stream:
            for number, line in enumerate(iter(partial(stream.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise base.row_too_long(f"{self.name}, line {number}")
                yield line

    @contextmanager
    def _open(self, encoding: str, newline: str | None, errors: str) -> Iterator[io.TextIOWrapper]:
        with self.file.open() as stream:
            codec = "utf-8-sig" if encoding == "utf-8" else encoding
            with io.TextIOWrapper(stream, codec, errors, newline) as text:
                yield text

    def _first_bad_line(self, encoding: str) -> int:
        number = 1
        try:
            with self._open(encoding, None, "surrogateescape") as stream:
                while block := stream.read(1 << 16):
                    if bad := re.search("[\udc80-\udcff]", block):
                        return number + block.count("\n", 0, bad.start())
                    number += block.count("\n")
        except UnicodeError:
            pass  # Wide encodings can't escape every byte; this is the nearest line known.
        return number

    def _detect(self, head: bytes, table: FileTable) -> str:
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(len(head) // 16, 4 * min(even, odd), 2):
            table.note("read as UTF-16; if that is wrong, give --encoding.")
            return "utf-16-le" if odd > even else "utf-16-be"
        if _is_utf8(self.file):
            return "utf-8"
        if len(re.findall(rb"[\x00-\x08\x0e-\x1a]", head)) > len(head) // 20:
            raise InputError(
                f"{self.name} is not a text file. Give its --data-format or its --encoding."
            )
        sample, some_utf8 = self._non_ascii_lines()
        encoding, candidates = _guess_legacy(sample)
        place = f"{self.name}, line {self._first_bad_line('utf-8')}"
        if some_utf8 and encoding in (None, "cp1252"):
            raise InputError(
                f"{place}: this is not UTF-8, though other lines are. Repair the line, or give "
                "--encoding if the whole file has another."
            )
        if encoding is None:
            likely = f" (it may be {' or '.join(candidates)})" if candidates else ""
            raise InputError(
                f"{place}: this is not UTF-8, and there is no telling which encoding it is{likely}."
                " Give --encoding, or save the file as UTF-8."
            )
        words = sample.decode(encoding, "replace").split()
        example = next((word for word in words if not word.isascii()), "")[:40]
        table.note(f"read as {encoding}, which gives {example!r}; if wrong, give --encoding.")
        return encoding

    def _non_ascii_lines(self) -> tuple[bytes, bool]:
        """Lines that are not UTF-8, and whether any line with accents is."""
        sample = bytearray()
        some_utf8 = False
        with self._open("utf-8", None, "surrogateescape") as stream:
            for line in iter(partial(stream.readline, _SAMPLE_BYTES), ""):
                if line.isascii():
                    continue
                if not re.search("[\udc80-\udcff]", line):
                    some_utf8 = True
                elif len(sample) < _SAMPLE_BYTES:
                    sample += line.encode("utf-8", "surrogateescape")
        return bytes(sample), some_utf8


def _is_utf8(file: DataFile) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for block in file.blocks():
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _guess_legacy(sample: bytes) -> tuple[str | None, list[str]]:
    """The encoding if the sample leaves little doubt, and the likeliest ones."""
    # Statistical detectors are poor at the commonest case: English with a few accents.
    western = sample.decode("cp1252", "replace")
    doubts = len(_ACCENT_RUN.findall(western)) + len(_NOT_WESTERN.findall(western))
    if "\ufffd" not in western and doubts <= western.count("\n") // 50:
        return "cp1252", []

    from charset_normalizer import from_bytes

    matches = list(from_bytes(sample, cp_isolation=_LEGACY_ENCODINGS.split()))
    candidates = [match.encoding for match in matches[:3]]
    if not matches or sum(byte > 127 for byte in sample) < 100:
        return None, candidates
    best, *others = matches
    clear = all(
        other.chaos > best.chaos + 0.02 or other.coherence < best.coherence - 0.1
        for other in others
    )
    return (best.encoding if clear and best.chaos < 0.1 else None), candidates
