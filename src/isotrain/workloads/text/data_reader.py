"""Get a run's task and tokens: from an earlier reading of the same files, or in one reading."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

from isotrain.config.commands import TrainOptions
from isotrain.corpus.blocks import Blocks
from isotrain.corpus.page_cache import size_advice
from isotrain.data.spool import MisjudgedError
from isotrain.data.table import Table
from isotrain.errors import InputError
from isotrain.events import Event, Listener, Notice
from isotrain.models.source import Source
from isotrain.workers.base import Launcher
from isotrain.workloads.text import remembered
from isotrain.workloads.text.inputs import TrainingInputs, find_model, open_inputs
from isotrain.workloads.text.rows import Spools
from isotrain.workloads.text.tokenized import Tokenized, stored, tokenize_all


class DataReader:
    """Call `open` and then `tokenize`, and both again for as long as `tokenize` returns None.

    A large file is opened by its head, and checked while it is tokenised. If a late row brings a
    new column, the task is chosen again, and the tokens are reused unless that choice differs.
    """

    def __init__(
        self, options: TrainOptions, emit: Listener, find: Callable[..., Source], *, recalls: bool
    ) -> None:
        """With `recalls`, the inputs may have no rows, because no file was opened."""
        self._options, self._emit, self._find = options, emit, cache(find)
        self._recalls = recalls
        self._spools: Spools = {}
        self._key: object | None = None
        self._recalled: Tokenized | None = None
        self._opening: remembered.Opening | None = None
        self._notices: tuple[list[str], list[str]] = [], []
        self._shown: set[str] = set()
        self._shown_earlier: set[str] = set()
        self._lacks_model = False

    def emit(self, event: Event) -> None:
        """Pass on an event, unless it is a notice that an earlier attempt has shown."""
        if isinstance(event, Notice):
            if event.text in self._shown_earlier:
                return
            self._shown.add(event.text)
        self._emit(event)

    def open(self) -> TrainingInputs:
        first, self._shown_earlier = not self._spools, set(self._shown)
        if first:
            self._key = remembered.key_of(self._options)
        may_recall = first and self._recalls and self._key is not None
        if may_recall and (found := remembered.recall(self._key, self._options, self._find)):
            self._inputs, self._recalled, self._notices = found
            self._show(self._notices[0])
            return self._inputs
        while True:
            try:
                return self._attempt()
            except MisjudgedError:
                self._shown_earlier = set(self._shown)

    def tokenize(self, launcher: Launcher) -> Tokenized | None:
        if self._recalled is not None:
            self._show([*self._notices[1], *_cache_advice(self._recalled)])
            return self._recalled

        def emit(event: Event) -> None:
            if isinstance(event, Notice):
                self._notices[1].append(event.text)
            self.emit(event)

        try:
            try:
                data = tokenize_all(self._inputs, launcher, self._options, emit)
            except InputError:
                self._check_heads()
                raise
        except MisjudgedError:
            return None
        if any(spool.outdated for spool in self._spools.values()):
            return None
        for spool in self._spools.values():
            spool.release()
        # The key is checked again, because a file may have changed since it was listed.
        if self._opening and self._key == remembered.key_of(self._options):
            remembered.remember(self._key, self._opening, data, self._spools, self._notices)
        self._show(_cache_advice(data))
        return data

    def _attempt(self) -> TrainingInputs:
        for spool in self._spools.values():
            spool.start_again()
        self._notices = [], []
        waiting: list[str] = []

        def emit(event: Event) -> None:
            if isinstance(event, Notice):
                self._notices[0].append(event.text)
                # A scan of the labels may yet disprove what the head of a file showed.
                if waiting or any(spool.unchecked for spool in self._spools.values()):
                    waiting.append(event.text)
                    return
            self.emit(event)

        read: dict[str, object] = {}
        watched = cast(TrainOptions, remembered.Watched(self._options, read))
        try:
            self._inputs = inputs = open_inputs(watched, emit, self._found, self._spools)
        except InputError:
            if not self._lacks_model:
                self._check_heads()
            self._show(waiting)
            raise
        self._show(waiting)
        sources = [*inputs.train.values(), *inputs.held_out.values()]
        if self._key is not None and any(isinstance(rows, Table) for rows in sources):
            models = find_model(self._options, self._find)
            self._opening = remembered.Opening.of(inputs.task, read, *models)
        return inputs

    def _found(self, *arguments: Any, **options: Any) -> Source:
        try:
            return self._find(*arguments, **options)
        except InputError:
            self._lacks_model = True
            raise

    def _check_heads(self) -> None:
        """After an error, raise `MisjudgedError` if it may come from columns that show up later."""
        if any(spool.faulty for spool in self._spools.values()):
            return
        for spool in self._spools.values():
            with spool.last_pass():
                for table in [table for table in spool.unchecked if table.has_head]:
                    table.check()
        if any(spool.outdated for spool in self._spools.values()):
            raise MisjudgedError

    def _show(self, notices: list[str]) -> None:
        for text in notices:
            self.emit(Notice(text))


def _cache_advice(data: Tokenized) -> list[str]:
    """It depends on the environment, so it is not among the notices that are remembered."""
    sources = map(stored, data.train.values())
    return size_advice(each.stream for each in sources if isinstance(each, Blocks))
