"""Read JSON and JSON Lines. The content decides which, because the extension is often wrong."""

import re
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

from isotrain.config.reading import Reading
from isotrain.data.columns import list_names
from isotrain.data.readers.base import MAX_COLUMNS, DataFile, check_column_count
from isotrain.data.readers.decoding import TextFile
from isotrain.data.readers.json_stream import JsonStream
from isotrain.data.readers.streamed import Findings, StreamedTable
from isotrain.data.table import Rows
from isotrain.data.values import excerpt
from isotrain.errors import InputError

_PARTS_OF_ONE_ROW = {"messages", "conversation", "conversations", "tools", "prompt", "completion"}
# In a .jsonl file, one object is one row, unless it starts as a .json file's wrapper does.
_USUAL_WRAPPER = re.compile(rb'"(data|rows|records|examples)"\s*:\s*\[\s*\{')


class JsonLinesTable(StreamedTable):
    optional_columns = True
    may_be_wrapped = False

    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        self._text = TextFile(self, reading.encoding)
        self._wrapper = self._find_wrapper()
        self.decisions["wrapper"] = self._wrapper
        if self._wrapper is not None:
            self.note(f"the rows are the list under {self._wrapper!r}.")
        self._gaps: list[str] = []
        self.begin()

    def read(self, findings: Findings | None) -> Generator[tuple[int, dict[str, Any]], None, None]:
        if findings is None:
            yield from self._rows(check=False)
            return
        count, row = 0, dict[str, Any]()
        for line, row in self._rows(check=True):
            count += 1
            findings.keys.update(iter(row))
            if len(findings.keys) > MAX_COLUMNS:
                check_column_count(len(findings.keys), f"{self.name}, line {line}")
            yield line, row
        if not findings.keys:
            raise InputError(f"{self.name} is empty.")
        if count == 1 and all(isinstance(value, dict) for value in row.values()):
            raise InputError(
                f"{self.name} holds one object of objects, not rows. Save it as a list of "
                'objects: in pandas, with to_json(orient="records").'
            )

    def adopt(self, findings: Findings) -> None:
        self.columns, self.row_count = list(findings.keys), findings.rows
        others = [note for note in self.notes if note not in self._gaps]
        optional = [name for name, count in findings.keys.items() if count < findings.rows]
        gap = f"{self.name}: some rows lack {list_names(optional)}, read as blank there."
        self._gaps = [gap] if optional else []
        self.notes = others + self._gaps

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        body = ((line, [*map(row.get, names)]) for line, row in self.rows())
        for group in self.counted_groups(enumerate(body, 1), size):
            yield Rows(
                {name: [cells[i] for _, (_, cells) in group] for i, name in enumerate(names)},
                # Add the row number when rows share a line, as in an unindented list.
                [
                    f"{self.name}, line {line}" + (f", row {index}" if line < index else "")
                    for index, (line, _) in group
                ],
            )

    def _rows(self, *, check: bool) -> Iterator[tuple[int, dict[str, Any]]]:
        kind = None
        with self._text.open(newline=None) as text:
            for line, value in self._values(JsonStream(text, self.name, check=check)):
                kind = kind or (str if isinstance(value, str) else dict)
                if not isinstance(value, kind):
                    raise InputError(
                        f"{self.name}, line {line}: found {excerpt(value)} where a row should be. "
                        'Write every row as an object, such as {"text": "..."}.'
                    )
                yield line, value if isinstance(value, dict) else {"text": value}

    def _values(self, stream: JsonStream) -> Iterator[tuple[int, Any]]:
        if self._wrapper is not None:
            for key in _keys(stream):
                if key == self._wrapper:
                    stream.expect("[")
                    yield from stream.items()
                    return
                _skip_value(stream)
            return
        yield from stream.whole_lines()
        if stream.line == 1 and stream.skip("["):
            yield from stream.items()
            if stream.peek():
                raise InputError(
                    f"{stream.place}: more follows the list of rows. Write one list, or one "
                    'object per line, such as {"messages": [...]}.'
                )
        else:
            while stream.peek():
                if not stream.skip(","):
                    yield stream.line, stream.value()

    def _find_wrapper(self) -> str | None:
        """Return the key that holds the rows, if the file is one object like {"data": [...]}."""
        with self._text.open(newline=None) as text:
            stream = JsonStream(text, self.name, check=False)
            if stream.peek() != "{":
                return None
            if not self.may_be_wrapped and not _USUAL_WRAPPER.search(self.file.head(200)):
                return None
            lists = [key for key in _keys(stream) if _skip_value(stream)]
            if stream.peek() or _PARTS_OF_ONE_ROW.intersection(lists):
                return None
        if len(lists) > 1:
            raise InputError(
                f"{self.name} holds several lists of rows: {list_names(lists)}. "
                "Save each in a file of its own."
            )
        return lists[0] if lists else None


class JsonTable(JsonLinesTable):
    may_be_wrapped = True


def _keys(stream: JsonStream) -> Iterator[str]:
    """Yield the keys of the next object. The caller must read the value after each key."""
    stream.expect("{")
    while not stream.skip("}"):
        key = str(stream.value())
        stream.expect(":")
        stream.peek()
        yield key
        if stream.peek() != "}":
            stream.expect(",")


def _skip_value(stream: JsonStream) -> bool:
    """Skip the next value. Return True if it was a list of objects."""
    if not stream.skip("["):
        stream.value()
        return False
    return dict in {type(item) for _, item in stream.items()}
