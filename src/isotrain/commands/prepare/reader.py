"""Stream the rows of one file on a worker, by the columns that the driver chose."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from isotrain.config.commands import TrainOptions
from isotrain.config.reading import Reading
from isotrain.credentials import public
from isotrain.data.columns import find_column, list_names
from isotrain.data.listing import SourceFile
from isotrain.data.selection import Selection, ignoring
from isotrain.data.split_column import find_split_column
from isotrain.data.table import Rows, Table
from isotrain.data.views import Renamed, Roles
from isotrain.errors import InputError
from isotrain.runs.checkpoints import digest
from isotrain.workloads.text.accounting import mentions_weight, refuse_meaningful
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel
from isotrain.workloads.text.tasks.chat_columns import has_answers
from isotrain.workloads.text.tasks.guessing import LABEL_NAMES, TEXT_NAMES, ColumnGuesser

BATCH_ROWS = 64
"""Few, since a row may be a whole book."""
_TOKEN_ROLES = ("labels", "attention_mask")

Result = TypeVar("Result")


def with_roles(data: Selection, named: dict[str, str], reading: Reading) -> Roles:
    """Choose the columns, and refuse the rows, as training would."""
    guesser = ColumnGuesser(data.usable, named)
    columns = CausalLanguageModel.choose_columns(guesser, labelled=True)
    # Otherwise a system prompt or a list of tools would be taken for the text.
    if "text" in columns and not guesser.by_name("text", TEXT_NAMES) and has_answers(guesser):
        raise InputError(
            f"{guesser.table.name} holds chats or prompts with answers, and only running text can "
            "be prepared. Give the files to `isotrain train` directly. To prepare only the column "
            f"{columns['text']!r}, name it with --text-column."
        )
    as_training = TrainOptions.model_construct(task="causal-lm", **dict(reading))
    refuse_meaningful(guesser, columns, as_training)
    return Roles(guesser.table, columns)


@dataclass(frozen=True)
class FileReader:
    reading: Reading
    named: dict[str, str]
    """The columns that the user named, by role."""
    columns: dict[str, str]
    seen: list[str]
    """The columns that the driver chose from."""

    @property
    def key(self) -> str:
        return digest([self.reading.model_dump(exclude_none=True), self.columns])

    def read(
        self, file: SourceFile, consume: Callable[[Iterable[Rows]], Result], notes: list[str]
    ) -> Result | None:
        """Return None for an empty file. `consume` may be called twice, and must start afresh."""

        def stream(table: Table) -> Result:
            columns, at_first = self._columns_of(table), [*table.columns]
            self._check(table, columns)
            result = consume(Renamed(table, columns).batches(BATCH_ROWS))
            if late := self._columns_of(table).keys() - columns.keys():
                raise InputError(
                    f"{table.name}: later rows have {list_names(sorted(late))}, and the first rows "
                    "don't. Give it in every row, or in none."
                )
            if table.columns != at_first:
                self._check(table, columns)
            notes.extend(table.notes)
            return result

        _require_same_file(file)
        result = file.read(stream, self.reading, expected=[*self.named.values()])
        if result is None:
            notes.append(f"{file.name} is empty, so it was skipped.")
        return result

    def _columns_of(self, table: Table) -> dict[str, str]:
        role = "text" if "text" in self.columns else "input_ids"
        if (own := find_column(table, self.columns[role])) is None:
            raise InputError(
                f"{table.name} has the columns {list_names(table.columns)}, and not "
                f"{self.columns[role]!r} as the first file has. Rename the column, or give only "
                "the files that belong together, by name or with a pattern."
            )
        others = () if role == "text" else _TOKEN_ROLES
        found = {other: find_column(table, self.columns.get(other, other)) for other in others}
        ignored = self._ignored(table)
        return {role: own} | {r: name for r, name in found.items() if name and name not in ignored}

    def _ignored(self, table: Table) -> list[str]:
        found = (find_column(table, name) for name in self.reading.ignore_columns or ())
        return [name for name in found if name]

    def _check(self, table: Table, columns: dict[str, str]) -> None:
        """Training sees all rows, so a column or a weight that the driver didn't see may matter."""
        self._refuse_splits(table, columns)
        ignored = self._ignored(table)
        unused = {*table.columns} - {*columns.values(), *ignored}
        settled = all(name in self.seen and not mentions_weight(name) for name in unused)
        if settled or next(table.batches(1), None) is None:
            return
        data = Selection(table, table, ignored, None, [])
        chosen = with_roles(data, self.named, self.reading).sources
        if (other := chosen.get("text")) not in (None, columns.get("text")):
            raise InputError(
                f"{table.name}: the text seems to be in {other!r}, which the source's first rows "
                f"lack, and not in {next(iter(columns.values()))!r}. Name it with --text-column, "
                f"or give {ignoring(self.reading, [other])}."
            )

    def _refuse_splits(self, table: Table, columns: dict[str, str]) -> None:
        """Which rows a split column selects depends on all files, and a worker sees only some."""
        taken = [*columns.values(), *LABEL_NAMES, *(self.reading.ignore_columns or ())]
        if table.columns[1:] and (column := find_split_column(table, taken)):
            raise InputError(
                f"{table.name}: {list_names(column.columns)} says which split each row is in, "
                "though not in the source's first rows. Choose a split with --train-split, or "
                f"prepare every row with {ignoring(self.reading, column.columns)}."
            )


def files_key(files: Sequence[SourceFile]) -> str | None:
    """Changes whenever one of the files does. None if their storage can't tell."""
    if not all(file.stamp.version for file in files):
        return None
    return digest([[public(f.name), f.stamp.size, f.stamp.version, repr(f.guess)] for f in files])


def _require_same_file(file: SourceFile) -> None:
    """On a cluster, a local path may lead to nothing or to another file."""
    if "file" not in file.file.filesystem.protocol:
        return
    try:
        size = file.file.filesystem.size(file.file.path)
    except OSError:
        size = None
    if size != file.stamp.size:
        raise InputError(
            f"A worker doesn't see {file.name} as the driver did. If the file has changed, run the "
            "command again. On a cluster, give files that every node shares, or a URL."
        )
