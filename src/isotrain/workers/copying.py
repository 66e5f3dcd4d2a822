"""Make a dataset's rows readable on every worker, whether or not there is a driver."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from isotrain.data.indexed import FILES, IndexedRows, owning, write_rows
from isotrain.runs.storage import Folder
from isotrain.system.files import writing
from isotrain.system.scratch import scratch_folder
from isotrain.workers import group
from isotrain.workers.launchers.base import Launcher, LocalFolder, SharedFolder

_CHUNK_BYTES = 32 * 2**20

OnLeader = Callable[[Callable[[], Any]], Any]


def stored_for_workers(
    dataset: Any, name: str, launcher: Launcher, cleanup: ExitStack
) -> tuple[IndexedRows, SharedFolder]:
    """Return the rows for the driver and their folder for workers. `cleanup` deletes the files."""
    if launcher.name == "torchrun":
        rows = indexed_together(dataset, name, launcher.on_leader)
        cleanup.callback(len, rows)  # Keeps `rows` alive: its files are deleted with it.
        return rows, LocalFolder(rows.folder)
    folder = cleanup.enter_context(scratch_folder())
    write_rows(dataset, folder, name)
    return IndexedRows(folder), launcher.share(folder)


def indexed_together(
    dataset: Any, name: str, on_leader: OnLeader = group.on_first_worker
) -> IndexedRows:
    """Call this on all workers. Only one reads `dataset`, so all get even a random order alike."""
    with ExitStack() as cleanup:
        own = cleanup.enter_context(scratch_folder())

        def write() -> Path:
            write_rows(dataset, own, name)
            return own

        source: Path = on_leader(write)
        visible = all((source / file).is_file() for file in FILES)
        if not all(group.gather(visible)):
            for file in FILES:
                _copy(source / file, None if visible else own / file, on_leader)
        if visible and source != own:
            # The leader deletes its files when it is done. A hard link keeps them for this worker.
            try:
                for file in FILES:
                    (own / file).hardlink_to(source / file)
            except OSError:
                own = source
        rows = owning(own, cleanup.pop_all())
        group.gather(None)
        return rows


def _copy(source: Path, target: Path | None, on_leader: OnLeader) -> None:
    for start in itertools.count(0, _CHUNK_BYTES):
        read = partial(Folder(str(source.parent)).read, source.name, start, start + _CHUNK_BYTES)
        chunk = on_leader(read)
        if target is not None:
            with writing(target), target.open("ab") as file:
                file.write(chunk)
        if not chunk:
            return
