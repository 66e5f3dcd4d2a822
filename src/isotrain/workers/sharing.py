"""Make sure that every worker can read a dataset's rows, and use the run's folder."""

import itertools
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from isotrain.data.indexed import FILES, IndexedRows, owning, write_rows
from isotrain.errors import InputError, IsotrainError
from isotrain.events import Listener, Notice
from isotrain.runs.storage import PARTIAL, Folder
from isotrain.system.files import writing
from isotrain.system.scratch import scratch_folder
from isotrain.workers import group
from isotrain.workers.base import Launcher, LocalFolder, SharedFolder

_CHUNK_BYTES = 32 * 2**20

OnLeader = Callable[[Callable[[], Any]], Any]


def require_shared(folder: Folder, has_drivers_files: Callable[[], bool], option: str) -> None:
    """Call this on all workers. It fails early if one can't use the folder that the driver uses."""
    problem, probe = None, f"{PARTIAL}probe-{group.rank()}"
    try:
        if has_drivers_files():
            folder.write(probe, b"")
            folder.remove(probe)
        else:
            problem = "doesn't see the files that the driver wrote there"
    except IsotrainError as error:
        problem = f"can't use it ({error})"
    for rank, (node, found) in enumerate(group.gather((socket.gethostname(), problem))):
        if found:
            raise InputError(
                f"Every worker must share {folder}, but worker {rank} on node {node} {found}. Give "
                f"{option} a folder that all nodes mount, or a URL such as s3://bucket/run with "
                "credentials on every node."
            )


def stored_for_workers(
    dataset: Any, name: str, launcher: Launcher, cleanup: ExitStack, emit: Listener
) -> tuple[IndexedRows, SharedFolder]:
    """Return the rows for the driver and their folder for workers. `cleanup` deletes the files."""

    def say(note: str) -> None:
        emit(Notice(note))

    if launcher.name == "torchrun":
        rows = indexed_together(dataset, name, launcher.on_leader, say)
        cleanup.callback(len, rows)  # Keeps `rows` alive: its files are deleted with it.
        return rows, LocalFolder(rows.folder)
    folder = cleanup.enter_context(scratch_folder())
    write_rows(dataset, folder, name, say)
    return IndexedRows(folder), launcher.share(folder)


def indexed_together(
    dataset: Any,
    name: str,
    on_leader: OnLeader = group.on_first_worker,
    say: Callable[[str], None] | None = None,
) -> IndexedRows:
    """Call this on all workers. One reads `dataset` for all, in case its order is random."""
    with ExitStack() as cleanup:
        own = cleanup.enter_context(scratch_folder())

        def write() -> Path:
            write_rows(dataset, own, name, say)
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
