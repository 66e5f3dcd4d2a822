"""What a worker does: read its files, tokenise its pieces, and write their shards."""

import zlib
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from isotrain.commands.prepare.encoding import Encoding
from isotrain.commands.prepare.output import WORK, Output
from isotrain.commands.prepare.pieces import Cutter, Lane, Piece
from isotrain.commands.prepare.reader import FileReader, files_key
from isotrain.commands.prepare.receipts import Outline, Receipt
from isotrain.corpus.manifest import PAGE_TOKENS, Shard
from isotrain.credentials import redact
from isotrain.data.cache import Tally
from isotrain.data.table import Rows
from isotrain.errors import InputError
from isotrain.runs.checkpoints import digest
from isotrain.runs.lock import LockLostError
from isotrain.system.overrides import environment
from isotrain.workloads.text.tokenizing import Ids

SHARD_TOKENS = 1 << 25

Report = Callable[[Receipt | Outline], None]
Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class Job:
    encoding: Encoding
    reader: FileReader
    piece_size: int
    output: Output | None
    """None to write nothing, and only to say which pieces the rows make."""

    def __call__(self, item: Lane | Piece, report: Report) -> None:
        self._require_shared_output()
        with environment({"TOKENIZERS_PARALLELISM": "false"}):
            if isinstance(item, Piece):
                report(self._finish(item))
            elif not self._report_finished(item, report):
                self._read(item, report)

    def _require_shared_output(self) -> None:
        try:
            if self.output:
                self.output.require_held()
        except LockLostError:
            assert self.output
            raise InputError(
                f"A worker doesn't see the driver's files in --output {self.output.folder}. Give "
                "a folder that every node shares, or a URL such as s3://bucket/corpus."
            ) from None

    def _report_finished(self, lane: Lane, report: Report) -> bool:
        """If an earlier run finished this lane, and its files are unchanged, read none of them."""
        if not (name := self._outline_name(lane)) or not (outline := self._load(Outline, name)):
            return False
        for name in outline.receipts[lane.first :: lane.stride]:
            if (receipt := self._stored_receipt(name)) is None:
                return False
            report(receipt)
        report(outline)
        return True

    def _read(self, lane: Lane, report: Report) -> None:
        def take(pieces: Iterable[Piece]) -> None:
            for piece in pieces:
                if self.output and piece.number % lane.stride == lane.first:
                    report(self._finish(piece))

        def cut(before: Cutter, batches: Iterable[Rows]) -> Cutter:
            cutter = before.copy()  # A reader starts a file again if it misjudged the encoding.
            for rows in batches:
                take(cutter.add(rows))
            return cutter

        cutter, notes = Cutter(lane.group, self.piece_size, self.encoding.key), list[str]()
        for file in lane.files:
            cutter = self.reader.read(file, partial(cut, cutter), notes) or cutter
        take(cutter.close())
        notes = [*map(redact, notes)]  # They are stored, and may name a URL.
        outline = Outline(group=lane.group, receipts=cutter.receipts, notes=notes)
        if name := self._outline_name(lane):
            self._store(name, outline)
        report(outline)

    def _outline_name(self, lane: Lane) -> str | None:
        if self.output is None or (files := files_key(lane.files)) is None:
            return None
        key = digest([files, self.encoding.key, self.reader.key, self.piece_size])
        return f"{lane.group:05}-{key[:32]}"

    def _finish(self, piece: Piece) -> Receipt:
        if receipt := self._stored_receipt(piece.receipt):
            return receipt
        stream, tally, documents = array("i"), Tally(), 0
        for rows in piece.batches:
            encoded = self.encoding.encode(rows)
            for example in encoded.examples:
                stream.extend(cast(Ids, example["input_ids"]))
            tally.merge(encoded.tally)
            documents += len(encoded.examples)
        tokens = np.frombuffer(stream, np.intc)
        shards = [
            self._write_shard(
                f"{piece.name}{f'_{part}' if part else ''}.bin", tokens[at : at + SHARD_TOKENS]
            )
            for part, at in enumerate(range(0, len(tokens), SHARD_TOKENS))
        ]
        receipt = Receipt(
            name=piece.receipt,
            shards=shards,
            documents=documents,
            highest_token=int(tokens.max(initial=0)),
            tally=tally,
        )
        self._store(piece.receipt, receipt)
        return receipt

    def _write_shard(self, name: str, tokens: NDArray[np.intc]) -> Shard:
        stored = tokens.astype(self.encoding.dtype)
        self._write(name, stored.tobytes())
        pages = (stored[at : at + PAGE_TOKENS] for at in range(0, len(stored), PAGE_TOKENS))
        return Shard(name=name, tokens=len(stored), checksums=[zlib.crc32(p.data) for p in pages])

    def _stored_receipt(self, name: str) -> Receipt | None:
        assert self.output
        receipt, width = self._load(Receipt, name), np.dtype(self.encoding.dtype).itemsize
        with suppress(FileNotFoundError):
            size = self.output.folder.size
            if receipt and all(size(each.name) == each.tokens * width for each in receipt.shards):
                return receipt
        return None

    def _load(self, kind: type[Record], name: str) -> Record | None:
        assert self.output
        with suppress(FileNotFoundError, ValidationError):
            return kind.model_validate_json(self.output.folder.read(f"{WORK}/{name}.json"))
        return None

    def _store(self, name: str, record: BaseModel) -> None:
        self._write(f"{WORK}/{name}.json", record.model_dump_json().encode())

    def _write(self, name: str, content: bytes) -> None:
        assert self.output
        self.output.require_held()
        self.output.folder.write(name, content)
