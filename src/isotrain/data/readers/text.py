"""Read plain text, with one row per line, paragraph or file."""

from collections.abc import Iterator, Sequence

from isotrain.config.reading import Reading
from isotrain.data.readers import base
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.decoding import TextFile
from isotrain.data.table import Rows


class TextTable(FileTable):
    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        self._text = TextFile(self, reading.encoding)
        self._unit = self.decisions["unit"] = reading.text_unit
        self.columns = ["text"]
        self.row_count = sum(1 for _ in self._documents())

    def batches(self, size: int) -> Iterator[Rows]:
        for group in self.counted_groups(self._documents(), size):
            yield Rows(
                {"text": [text for _, text in group]},
                [f"{self.name}, line {number}" for number, _ in group],
            )

    def _documents(self) -> Iterator[tuple[int, str]]:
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
