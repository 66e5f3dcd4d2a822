"""Decode a text file into lines, in the encoding that the user gave or that chardet detects."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice

import chardet

from isotrain.data.readers import base
from isotrain.data.readers.base import FileTable
from isotrain.errors import InputError

# Offered every encoding it knows, chardet takes ASCII such as "+AGE-" or "~{" for UTF-7 or HZ,
# and short Windows-1252 files for rare code pages. It needs iso8859_1 and iso8859_9 to rank
# English and Turkish correctly.
_CANDIDATES = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 "
    "cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 big5 gb18030 euc_jp koi8_r "
    "mac_roman iso8859_1 iso8859_2 iso8859_5 iso8859_9 cp850 cp866"
)
# None means binary, which chardet also says of ASCII with control characters. The two ISO code
# pages would turn the curly quotes of their Windows supersets into control characters.
_READ_AS = {None: "utf-8", "ascii": "utf-8", "iso8859-1": "cp1252", "iso8859-9": "cp1254"}
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_MAX_DETECTED_BYTES = 32 << 20
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
    """A file that is decoded strictly: a byte that its encoding lacks is an error."""

    def __init__(self, table: FileTable, encoding: str | None) -> None:
        self.file = table.file
        self.name = table.name
        # A byte-order mark overrides --encoding, because one option covers all of a run's files.
        detected = _detect(islice(self.file.blocks(1024), 1 if encoding else None))
        chosen = encoding if encoding and detected not in _WITH_BYTE_ORDER_MARK else detected
        self.encoding = codecs.lookup(chosen).name.removesuffix("-sig")
        table.decisions["encoding"] = self.encoding
        if not encoding and detected not in ("utf-8", *_WITH_BYTE_ORDER_MARK):
            self._report_guess(table)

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
        """Yield lines with their endings. Only CR and LF end a line, not U+2028 or a form feed."""
        limit = base.MAX_ROW_CHARACTERS
        with self.open(newline) as stream:
            for number, line in enumerate(iter(partial(stream.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise base.row_too_long(f"{self.name}, line {number}")
                yield line

    @contextmanager
    def _open(self, encoding: str, newline: str | None, errors: str) -> Iterator[io.TextIOWrapper]:
        codec = "utf-8-sig" if encoding == "utf-8" else encoding
        with self.file.open() as stream, io.TextIOWrapper(stream, codec, errors, newline) as text:
            yield text

    def _first_bad_line(self, encoding: str) -> int:
        number = 1
        try:
            with self._open(encoding, None, "surrogateescape") as stream:
                while block := stream.read(1 << 16):
                    if bad := _UNDECODED_BYTE.search(block):
                        return number + block.count("\n", 0, bad.start())
                    number += block.count("\n")
        except UnicodeError:
            pass  # UTF-16 and UTF-32 can't escape every byte, so give the last line reached.
        return number

    def _report_guess(self, table: FileTable) -> None:
        """Add a note with a decoded word to check, or refuse a damaged UTF-8 file.

        One bad byte makes a UTF-8 file look like a code page, which would garble every accent.
        """
        if self.encoding.startswith("utf"):
            table.note(f"read as {self.encoding}; if that is wrong, give --encoding.")
            return
        example, utf8_lines, other_lines = "", 0, 0
        with self._open("utf-8", None, "surrogateescape") as stream:
            for line in iter(partial(stream.readline, 1 << 16), ""):
                if not line.isascii() and _UNDECODED_BYTE.search(line):
                    example, other_lines = example or line, other_lines + 1
                elif not line.isascii():
                    utf8_lines += 1
        # In the other code pages, a short line can be valid UTF-8 by chance.
        if utf8_lines > (0 if self.encoding == "cp1252" else other_lines // 4):
            raise InputError(
                f"{self.name}, line {self._first_bad_line('utf-8')}: this is not UTF-8, though "
                "other lines are. Repair the line, or give --encoding if the file is not UTF-8."
            )
        text = example.encode("utf-8", "surrogateescape").decode(self.encoding, "replace")
        if word := next((w[:40] for w in re.split("[ \t\n]", text) if not w.isascii()), ""):
            table.note(f"read as {self.encoding}, which gives {word!r}; if wrong, give --encoding.")


def _detect(blocks: Iterable[bytes]) -> str:
    detector = chardet.UniversalDetector(
        max_bytes=_MAX_DETECTED_BYTES, include_encodings=_CANDIDATES.split(), compat_names=False
    )
    previous = b"\xff"
    for block in blocks:
        # chardet compares code pages on the first 16 KiB that it is fed, so don't spend those on
        # long runs of ASCII. The block after an accent may hold the rest of that character.
        if not (previous.isascii() and block.isascii()):
            detector.feed(block)
        if detector.done:
            break
        previous = block
    detected = detector.close()["encoding"]
    return _READ_AS.get(detected, str(detected))
