"""Decode a text file into lines, in the encoding that the user gave or that chardet detects."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial

from isotrain.data.readers import base
from isotrain.data.readers.base import FileTable
from isotrain.data.readers.streamed import StreamedTable
from isotrain.errors import InputError

# Offered every encoding it knows, chardet takes short Windows-1252 files for rare code pages.
# It needs iso8859_1 and iso8859_9 to rank English and Turkish correctly.
_CANDIDATES = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 cp1252 "
    "cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 big5 gb18030 euc_jp koi8_r mac_roman "
    "iso8859_1 iso8859_2 iso8859_5 iso8859_9 cp850 cp866"
)
# None means binary. The two ISO code pages would turn the curly quotes of their Windows supersets
# into control characters.
_READ_AS = {None: "utf-8", "iso8859-1": "cp1252", "iso8859-9": "cp1254"}
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_MAX_DETECTED_BYTES = 200_000
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1f]")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
    """A file that is decoded strictly: a byte that its encoding lacks is an error."""

    def __init__(self, table: FileTable, encoding: str | None) -> None:
        self.file = table.file
        self.name = table.name
        marked = marked_encoding(self.file.head(4096), encoding)
        self._has_mark = marked in _WITH_BYTE_ORDER_MARK
        if marked and not self._has_mark:
            table.note(f"read as {marked}; if that is wrong, give --encoding.")
        encoding = marked or encoding
        self._assumed_by = None
        if not encoding and isinstance(table, StreamedTable) and table.trusts_head:
            encoding, self._assumed_by = "utf-8", table
        self.encoding = codecs.lookup(encoding or self._detect(table)).name.removesuffix("-sig")
        table.decisions["encoding"] = self.encoding

    @contextmanager
    def open(self, newline: str | None) -> Iterator[io.TextIOWrapper]:
        try:
            with self._open(self.encoding, newline, "strict") as stream:
                yield stream
        except UnicodeError:
            if self._assumed_by is not None:
                raise self._assumed_by.misjudge() from None
            remedy = "Give the file's --encoding, or save it as UTF-8."
            if self._has_mark:
                remedy = "Repair the line: the file's byte-order mark overrides --encoding."
            raise InputError(
                f"{self.name}, line {self._first_bad_line(self.encoding)}: this is not "
                f"{self.encoding} text. {remedy}"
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

    def _detect(self, table: FileTable) -> str:
        """Return UTF-8 if the whole file is UTF-8, or else the code page of its other lines."""
        with suppress(UnicodeError), self._open("utf-8", "", "strict") as stream:
            while stream.read(1 << 16):
                pass
            return "utf-8"
        sample, utf8_lines, other_lines = bytearray(), 0, 0
        with self._open("utf-8", None, "surrogateescape") as stream:
            for line in iter(partial(stream.readline, 1 << 16), ""):
                if not _UNDECODED_BYTE.search(line):
                    utf8_lines += not line.isascii()
                    continue
                other_lines += 1
                if len(sample) < _MAX_DETECTED_BYTES:
                    sample += line.encode("utf-8", "surrogateescape")
        ranked = _rank(bytes(sample))
        encoding, confidence = next(iter(ranked.items()))
        text = sample.decode(encoding, "replace")
        # Windows-1252 is by far the commonest code page, so it wins a near tie.
        western = sample.decode("cp1252", "replace")
        if ranked.get("cp1252", 0) > 0.85 * confidence or text == western:
            encoding, confidence, text = "cp1252", 1, western
        place = f"{self.name}, line {self._first_bad_line('utf-8')}"
        # In the other code pages, a short line can be valid UTF-8 by chance.
        if utf8_lines > (0 if encoding == "cp1252" else other_lines // 4):
            raise InputError(
                f"{place}: this is not UTF-8, though other lines are. Repair the line, or give "
                "--encoding if the file is not UTF-8."
            )
        from chardet import MINIMUM_THRESHOLD

        if confidence < MINIMUM_THRESHOLD:
            raise InputError(
                f"{place}: this is not UTF-8, and there is no telling which encoding it is (it may "
                f"be {' or '.join(list(ranked)[:3])}). Give --encoding, or save the file as UTF-8."
            )
        word = next((w[:40] for w in re.split("[ \t\n]", text) if not w.isascii()), "")
        table.note(f"read as {encoding}, which gives {word!r}; if wrong, give --encoding.")
        return encoding


def marked_encoding(head: bytes, given: str | None) -> str | None:
    """Return the encoding that a byte-order mark shows or, if none is given, UTF-16 or UTF-32."""
    head = head[:4096]
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    # chardet takes a fifth of a second to load, and ordinary UTF-8 doesn't need it.
    if not _CONTROL_BYTE.search(head):
        with suppress(UnicodeError):
            codecs.getincrementaldecoder("utf-8")().decode(head)
            return None
    first = next(iter(_rank(head)))
    # A byte-order mark overrides --encoding, because one option covers all of a run's files.
    if first in _WITH_BYTE_ORDER_MARK or (not given and first.startswith(("utf-16", "utf-32"))):
        return first
    return None


@lru_cache(maxsize=4)
def _rank(sample: bytes) -> dict[str, float]:
    """Return chardet's confidence in each encoding, with its best guess first."""
    import chardet

    ranked: dict[str, float] = {}
    for guess in chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=_CANDIDATES.split(), compat_names=False
    ):
        name = guess["encoding"]
        ranked.setdefault(_READ_AS.get(name, str(name)), guess["confidence"])
    return ranked
