"""The driver's side of `prepare`: hand out the work, and write the manifest."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from isotrain.commands.prepare import pieces
from isotrain.commands.prepare.encoding import Encoding, load_encoding
from isotrain.commands.prepare.output import Output, finished_corpus, has_leftovers, locked
from isotrain.commands.prepare.reader import BATCH_ROWS
from isotrain.commands.prepare.receipts import Ledger, Outline
from isotrain.commands.prepare.source import Source, open_source
from isotrain.commands.prepare.worker import Job
from isotrain.config.preparing import PrepareOptions
from isotrain.corpus.manifest import UNFINISHED, Manifest
from isotrain.data.cache import Tally
from isotrain.errors import InputError, RunError
from isotrain.events import Activity, Listener, Notice
from isotrain.results import PrepareResult
from isotrain.runs.checkpoints import digest
from isotrain.runs.storage import Folder
from isotrain.system import library_logs
from isotrain.system.leases import Lease
from isotrain.system.scratch import cache_root
from isotrain.workers.base import Launcher


def run(options: PrepareOptions, launcher: Launcher, emit: Listener) -> PrepareResult:
    folder = Folder.at(options.output)
    manifest, prepared = finished_corpus(folder), False
    with ExitStack() as cleanup:
        cleanup.enter_context(library_logs.captured())
        source = open_source(options, folder, emit)
        encoding = load_encoding(options, source.sample, cleanup, emit)
        cleanup.enter_context(launcher)
        driver = _Driver(source, encoding, options.max_length, folder, launcher, emit)
        if manifest is None or has_leftovers(folder):
            with locked(folder, emit) as output:
                if manifest := finished_corpus(folder):  # It may have been finished meanwhile.
                    output.tidy()
                else:
                    manifest, prepared = driver.write(output), True
        if not prepared:
            driver.require_same(manifest)
    for sentence in manifest.tally.sentences():
        emit(Notice(sentence))
    tokens = sum(shard.tokens for shard in manifest.shards)
    return PrepareResult(folder.url, tokens, manifest.documents, len(manifest.shards), prepared)


class _Driver:
    def __init__(
        self,
        source: Source,
        encoding: Encoding,
        block_size: int | None,
        folder: Folder,
        launcher: Launcher,
        emit: Listener,
    ) -> None:
        self._source, self._encoding, self._block_size = source, encoding, block_size
        self._folder, self._launcher, self._emit = folder, launcher, emit
        self._options = digest([encoding.key, block_size, source.reader.key])
        self._sizes = digest([file.stamp.size for file in source.files])

    def write(self, output: Output) -> Manifest:
        if self._folder.has(UNFINISHED):
            self._emit(Notice(f"Resuming. Shards in {self._folder} that still fit are kept."))
        output.begin()
        ledger = self._go_through(output, f"Tokenising {self._source.name}")
        receipts, tally = ledger.receipts(), Tally()
        for receipt in receipts:
            tally.merge(receipt.tally)
        if not any(receipt.shards for receipt in receipts):
            reasons = " ".join(tally.sentences()) or "Give a source with some text."
            raise InputError(f"Nothing in {self._source.name} is left to prepare. {reasons}")
        manifest = Manifest(
            dtype=self._encoding.dtype,
            vocabulary=self._encoding.vocabulary(),
            block_size=self._block_size,
            documents=sum(receipt.documents for receipt in receipts),
            highest_token=max(receipt.highest_token for receipt in receipts),
            tally=tally,
            made_from={
                "options": self._options,
                "sizes": self._sizes,
                "rows": ledger.rows_digest(),
            },
            shards=[shard for receipt in receipts for shard in receipt.shards],
        )
        self._remember(manifest)
        output.finish(manifest)
        return manifest

    def require_same(self, manifest: Manifest) -> None:
        if manifest.made_from.get("options") != self._options:
            raise self._made_from("with another tokenizer or other options")
        if manifest.made_from.get("sizes") != self._sizes:
            raise self._made_from("from other files")
        if (memo := self._memo(manifest)) and memo.exists():
            return
        title = f"Comparing {self._source.name} with the corpus"
        if self._go_through(None, title).rows_digest() != manifest.made_from.get("rows"):
            raise self._made_from("from other rows")
        self._remember(manifest)

    def _go_through(self, output: Output | None, title: str) -> Ledger:
        source, launcher = self._source, self._launcher
        self._emit(Activity(title))
        ledger = Ledger(title, self._emit, source.notes)
        size = pieces.piece_size(source.files)
        job = Job(self._encoding, source.reader, size, output)
        logs = cache_root() / "logs" / f"prepare-{digest(self._folder.url)[:12]}"
        with Lease(logs, str(self._folder)):
            if source.files:
                groups = pieces.group_files(source.files, size)
                lanes = pieces.plan_lanes(groups, size, launcher.spread_size())
                launcher.spread(job, lanes, ledger.receive, logs)
                if source.has_changed():
                    raise RunError(
                        f"{source.name} changed while it was read. Run the command again."
                    )
            else:  # Without an output, the rows are only cut and no worker is needed.
                wanted = (piece for piece in self._cut_table(size, ledger) if output)
                launcher.spread(job, wanted, ledger.receive, logs)
            shutil.rmtree(logs, ignore_errors=True)
        return ledger

    def _cut_table(self, size: int, ledger: Ledger) -> Iterator[pieces.Piece]:
        cutter = pieces.Cutter(0, size, self._encoding.key)
        for rows in self._source.sample.batches(BATCH_ROWS):
            yield from cutter.add(rows)
        yield from cutter.close()
        ledger.receive(Outline(group=0, receipts=cutter.receipts, notes=[]))

    def _memo(self, manifest: Manifest) -> Path | None:
        """Says that files with these stamps gave these rows. A corpus itself holds no stamp."""
        key = self._source.stamps
        return (
            None if key is None else cache_root() / "prepared" / digest([key, manifest.made_from])
        )

    def _remember(self, manifest: Manifest) -> None:
        if memo := self._memo(manifest):
            with suppress(OSError):  # The next run would only be slower.
                memo.parent.mkdir(parents=True, exist_ok=True)
                memo.touch()

    def _made_from(self, how: str) -> InputError:
        return InputError(
            f"{self._folder} holds a corpus that was prepared {how}. Choose another --output, or "
            "remove that folder."
        )
