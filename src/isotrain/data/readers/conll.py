"""Read CoNLL: one token per line, with its tag last, and a blank line between sentences."""

import re
from collections.abc import Iterator, Sequence

from isotrain.config.reading import Reading
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.decoding import TextFile
from isotrain.data.readers.text import paragraphs
from isotrain.data.table import Rows
from isotrain.data.values import excerpt
from isotrain.errors import InputError, counted

# "#" is also a token, so only "# key = value" and "# id ..." are comments.
_NOT_A_TOKEN = re.compile(r"-DOCSTART-|# (\S+( \S+)? = |id\s)")


class ConllTable(FileTable):
    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        self._text = TextFile(self, reading.encoding)
        self._width = self._skipped = numbered = 0
        for _, fields in self._sentences():
            self.row_count += 1
            numbered += [row[0] for row in fields[:2]] == ["1", "2"][: len(fields)]
        if not self.row_count:
            raise InputError(f"{self.name} is empty.")
        if self._width > 2 and numbered == self.row_count:
            raise InputError(
                f"{self.name}: the first field numbers the tokens, as in CoNLL-U. Keep only the "
                "token and its tag, such as with `cut -f2,4`."
            )
        self.columns = ["tokens", "tags"][: self._width]
        if self._width > 2:
            self.note(f"of {self._width} fields, the first is the token and the last the tag.")
        if self._skipped:
            self.note(f"skipped {counted(self._skipped, 'comment or -DOCSTART- line')}.")

    def batches(self, size: int) -> Iterator[Rows]:
        for group in self.counted_groups(self._sentences(), size):
            columns = {
                name: [[row[field] for row in fields] for _, fields in group]
                for name, field in zip(self.columns, (0, -1), strict=False)
            }
            yield Rows(columns, [f"{self.name}, line {number}" for number, _ in group])

    def _sentences(self) -> Iterator[tuple[int, list[list[str]]]]:
        for start, lines in paragraphs(self._text):
            fields: list[list[str]] = []
            for number, line in enumerate(lines, start):
                if not fields and _NOT_A_TOKEN.match(line):
                    self._skipped += 1
                    continue
                line = line.rstrip(" \t\n")
                row = line.split("\t") if "\t" in line else [f for f in line.split(" ") if f]
                self._width = self._width or len(row)
                if len(row) != self._width:
                    raise InputError(
                        f"{self.name}, line {number}: found {counted(len(row), 'field')} where "
                        f"earlier lines have {self._width}: {excerpt(line)}. Give every token a "
                        "tag, and separate them with a tab if tokens contain spaces."
                    )
                fields.append(row)
            if fields:
                yield start, fields
