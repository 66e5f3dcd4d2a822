"""Read plain text, with one row per line, paragraph or file."""

import re
from collections.abc import Generator, Iterator, Sequence
from itertools import islice

from isotrain.config.reading import Reading
from isotrain.data.readers import base
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.decoding import TextFile
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.streamed import Findings, StreamedTable
from isotrain.data.table import Rows

_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f][\"')\u201d\u2019]?\s*$")


class TextTable(StreamedTable):
    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        self._text = TextFile(self, reading.encoding)
        self._unit = self.decisions["unit"] = reading.text_unit or "line"
        self.columns = ["text"]
        self.begin()

    def adopt(self, findings: Findings) -> None:
        self.row_count = findings.rows

    def batches(self, size: int) -> Iterator[Rows]:
        for group in self.counted_groups(self.rows(), size):
            yield Rows(
                {"text": [text for _, text in group]},
                [f"{self.name}, line {number}" for number, _ in group],
            )

    def line_ends(self) -> list[tuple[int, str]]:
        """Return the number and the last characters of the first lines that are not blank."""
        return [(number, line[-9:]) for number, line in islice(self.read(None), 200)]

    def read(self, findings: Findings | None) -> Generator[tuple[int, str], None, None]:
        if self._unit == "line":
            for number, line in enumerate(self._text.lines(), 1):
                if not line.isspace():
                    yield number, line.removesuffix("\n")
        elif self._unit == "paragraph":
            for number, lines in paragraphs(self._text):
                yield number, "".join(lines).removesuffix("\n")
        else:
            with self._text.open(newline=None) as stream:
                text = stream.read(base.MAX_ROW_CHARACTERS + 1)
            if len(text) > base.MAX_ROW_CHARACTERS:
                raise base.row_too_long(self.name, "Give --text-unit line or paragraph.")
            if text.strip():
                yield 1, text


def describe_unit(files: Sequence[TextTable], name: str, purpose: Purpose) -> list[str]:
    """Say that each line is a row, if the text looks as if it runs on from line to line."""
    lines = [file.line_ends() for file in files[:5]]
    count = sum(map(len, lines))
    has_gaps = any(own and own[-1][0] - own[0][0] >= len(own) for own in lines)
    unfinished = sum(not _SENTENCE_END.search(end) for own in lines for _, end in own)
    if count <= len(lines):
        return []
    if purpose.predicting:
        matters, effect = has_gaps or len(files) > 1, "gets a prediction of its own"
    else:
        matters = has_gaps or len(files) > 1 or (count > 5 and unfinished * 4 > count)
        effect = "is a text of its own, and the line breaks are not learnt"
    return [
        f"{name}: read with --text-unit line, so each line {effect}. To keep lines together, give "
        "--text-unit paragraph or --text-unit file."
    ] * matters


def paragraphs(text: TextFile) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the lines of each paragraph. Blank lines separate them."""
    lines: list[str] = []
    start = size = 0
    for number, line in enumerate(text.lines(), 1):
        if not line.isspace():
            if not lines:
                start, size = number, 0
            lines.append(line)
            size += len(line)
            if size > base.MAX_ROW_CHARACTERS:
                raise base.row_too_long(f"{text.name}, line {start}", "Split it with blank lines.")
        elif lines:
            yield start, lines
            lines = []
    if lines:
        yield start, lines
