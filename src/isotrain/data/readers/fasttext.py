"""Read fastText's format, in which each line is like `__label__good a fine film`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from isotrain.config.reading import Reading
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.decoding import TextFile
from isotrain.data.table import Rows

LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


class FastTextTable(FileTable):
    """A line with several labels gives a list of them, and a line with none gives a blank."""

    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        self._text = TextFile(self, reading.encoding)
        self.columns = ["text", "label"]
        self.row_count = sum(1 for _ in self._lines())

    def batches(self, size: int) -> Iterator[Rows]:
        for group in self.counted_groups(self._lines(), size):
            labels = [list(dict.fromkeys(LABEL.findall(line))) for _, line in group]
            columns: dict[str, list[Any]] = {
                "text": [LABEL.sub("", line).strip() for _, line in group],
                "label": [found[0] if len(found) == 1 else found or None for found in labels],
            }
            yield Rows(columns, [f"{self.name}, line {number}" for number, _ in group])

    def _lines(self) -> Iterator[tuple[int, str]]:
        # Files joined with `cat` may have a byte-order mark at the start of any line.
        lines = (line.lstrip("\ufeff") for line in self._text.lines())
        return ((number, line) for number, line in enumerate(lines, 1) if line.strip())
