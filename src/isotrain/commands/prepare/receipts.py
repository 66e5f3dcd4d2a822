"""What workers record and report, and the driver's sum of it."""

from pydantic import BaseModel

from isotrain.corpus.manifest import Shard
from isotrain.credentials import redact
from isotrain.data.cache import Tally
from isotrain.errors import RunError
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.checkpoints import digest

_MOST_NOTES = 12


class Receipt(BaseModel):
    """A finished piece. It is written after the piece's shards."""

    name: str
    shards: list[Shard]
    documents: int
    highest_token: int
    tally: Tally


class Outline(BaseModel):
    """A group that has been read to its end."""

    group: int
    receipts: list[str]
    notes: list[str]


class Ledger:
    """Takes the workers' reports in any order, and any number of times."""

    def __init__(self, title: str, emit: Listener, said: list[str]) -> None:
        self._title, self._emit = title, emit
        self._receipts: dict[str, Receipt] = {}
        self._outlines: dict[int, list[str]] = {}
        self._said, self._notes_left = set(map(redact, said)), _MOST_NOTES
        self._tokens = self._documents = 0

    def receive(self, report: Receipt | Outline) -> None:
        if isinstance(report, Outline):
            self._add_outline(report)
        elif report.name not in self._receipts:
            self._receipts[report.name] = report
            self._tokens += sum(shard.tokens for shard in report.shards)
            self._documents += report.documents
            self._emit(Activity(f"{self._title}, {self._tokens:,} tokens", self._documents))

    def receipts(self) -> list[Receipt]:
        return [self._receipts[name] for name in self._names()]

    def rows_digest(self) -> str:
        """The same for the same rows, wherever their files are."""
        return digest([name.partition(".")[0] for name in self._names()])

    def _names(self) -> list[str]:
        return [name for _, names in sorted(self._outlines.items()) for name in names]

    def _add_outline(self, outline: Outline) -> None:
        if self._outlines.setdefault(outline.group, outline.receipts) != outline.receipts:
            raise RunError(
                "Two workers read different rows from one file. It has changed meanwhile, or the "
                "nodes have different copies of it. Run again once all see the same files."
            )
        for note in outline.notes:
            if note not in self._said and self._notes_left:
                self._said.add(note)
                self._notes_left -= 1
                self._emit(Notice(note + " Further notes are left out." * (not self._notes_left)))
