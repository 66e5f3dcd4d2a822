"""Read CoNLL and CoNLL-U: one token per line, and a blank line between sentences."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from isotrain.config.reading import Reading
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.decoding import TextFile
from isotrain.data.readers.text import paragraphs
from isotrain.data.table import Rows
from isotrain.data.values import excerpt
from isotrain.errors import InputError, counted

CONLL_U_FIELDS = (
    "id",
    "tokens",
    "lemmas",
    "upos",
    "xpos",
    "feats",
    "head",
    "deprel",
    "deps",
    "misc",
)

# "#" is also a token, so only "# key = value" and "# id ..." are comments.
_NOT_A_TOKEN = re.compile(r"-DOCSTART-|# (\S+( \S+)? = |id\s)")
_HEADER = re.compile(r"(id\s+)?(word|token)s?(\s+\S+)*\s+(\w*tag|label|ner)s?\s*", re.IGNORECASE)
# CoNLL-U numbers a word "3", a token that spans two words "3-4", and an empty node "3.1".
_NUMBER = re.compile(r"[0-9]+([-.][0-9]+)?")


def fields_of(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    return line.split("\t") if "\t" in line else [field for field in line.split(" ") if field]


def is_numbered(rows: Sequence[list[str]]) -> bool:
    """Whether the first field of these lines, from the top of a file, counts the tokens."""
    numbered = sum(len(row) > 2 and bool(_NUMBER.fullmatch(row[0])) for row in rows)
    return numbered > 0.8 * len(rows) and any(row[0] == "1" for row in rows[:3])


class ConllTable(FileTable):
    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        self._text = TextFile(self, reading.encoding)
        top = (line for line in self._text.lines() if line.strip() and not line.startswith("#"))
        self._numbered = is_numbered([fields_of(line) for line in islice(top, 100)])
        self._width = self._skipped = self._not_words = 0
        blank = set(range(2, len(CONLL_U_FIELDS)))
        for _, fields in self._sentences():
            self.row_count += 1
            if self._width == len(CONLL_U_FIELDS):
                blank = {i for i in blank if all(row[i] == "_" for row in fields)}
        if not self.row_count:
            raise InputError(f"{self.name} is empty.")
        self._fields = self._name_fields(blank)
        self.columns = list(self._fields)
        if self._skipped:
            self.note(f"skipped {counted(self._skipped, 'comment, header or -DOCSTART- line')}.")
        if self._not_words:
            self.note(
                f"skipped {counted(self._not_words, 'line')} for multiword tokens (1-2) and empty "
                "nodes (1.1); the words of a multiword token are read."
            )

    def batches(self, size: int) -> Iterator[Rows]:
        for group in self.counted_groups(self._sentences(), size):
            columns = {
                name: [[row[field] for row in fields] for _, fields in group]
                for name, field in self._fields.items()
            }
            yield Rows(columns, [f"{self.name}, line {number}" for number, _ in group])

    def _name_fields(self, blank: set[int]) -> dict[str, int]:
        """Return each column's position in a line. `blank` has those that hold only "_"."""
        if not self._numbered:
            if self._width > 2:
                self.note(f"of {self._width} fields, the first is the token and the last the tag.")
            return {"tokens": 0, "tags": -1} if self._width > 1 else {"tokens": 0}
        if self._width == len(CONLL_U_FIELDS):
            return {name: i for i, name in enumerate(CONLL_U_FIELDS) if i and i not in blank}
        self.note("the first field numbers the tokens, so the second is read as the token.")
        if self._width == 3:
            return {"tokens": 1, "tags": 2}
        return {"tokens": 1} | {f"column_{i + 1}": i for i in range(2, self._width)}

    def _sentences(self) -> Iterator[tuple[int, list[list[str]]]]:
        for start, lines in paragraphs(self._text):
            fields: list[list[str]] = []
            for number, line in enumerate(lines, start):
                if self._numbered and line.lstrip("\ufeff").startswith("#"):
                    continue
                header = number == 1 and _HEADER.fullmatch(line)
                if header or (not fields and _NOT_A_TOKEN.match(line)):
                    self._skipped += 1
                    continue
                row = self._checked(line, number)
                if self._numbered and row[0] == "1" and fields and fields[-1][0] != "0":
                    # The blank line between two sentences is missing.
                    yield start, fields
                    start, fields = number, []
                if self._numbered and not row[0].isdigit():
                    self._not_words += 1
                else:
                    fields.append(row)
            if fields:
                yield start, fields

    def _checked(self, line: str, number: int) -> list[str]:
        row = fields_of(line)
        self._width = self._width or len(row)
        if len(row) != self._width:
            raise InputError(
                f"{self.name}, line {number}: found {counted(len(row), 'field')} where earlier "
                f"lines have {self._width}: {excerpt(line.rstrip())}. Give every token a tag, and "
                "separate them with a tab if tokens contain spaces."
            )
        if self._numbered and not _NUMBER.fullmatch(row[0]):
            raise InputError(
                f"{self.name}, line {number}: {excerpt(row[0])} is not a token's number, which "
                "the other lines start with. Correct the line."
            )
        return row
