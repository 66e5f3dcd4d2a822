"""Get one dataset's rows to every worker, with a driver to share them or without one."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from isotrain.data.indexed import FILES, IndexedRows, owning, write_rows
from isotrain.system.failures import as_failure
from isotrain.system.files import writing
from isotrain.system.scratch import scratch_folder
from isotrain.workers import group
from isotrain.workers.launchers.base import Launcher, LocalFolder, SharedFolder

_CHUNK_BYTES = 32 * 2**20

OnLeader = Callable[[Callable[[], Any]], Any]


def stored_for_workers(
    dataset: Any, name: str, launcher: Launcher, cleanup: ExitStack
) -> tuple[IndexedRows, SharedFolder]:
    """The rows for the driver, and their files for the workers, until `cleanup` closes."""
    if launcher.name == "torchrun":
        rows = indexed_together(lambda: dataset, name, launcher.on_leader)
        cleanup.callback(len, rows)  # The files last as long as `rows` is held.
        return rows, LocalFolder(rows.folder)
    folder = cleanup.enter_context(scratch_folder())
    write_rows(dataset, folder, name)
    return IndexedRows(folder), launcher.share(folder)


def indexed_together(dataset: Callable[[], Any], name: str, on_leader: OnLeader) -> IndexedRows:
    """Every worker calls this. One reads the dataset, so an unseeded shuffle can't differ."""
    with ExitStack() as cleanup:
        own = cleanup.enter_context(scratch_folder())

        def write() -> Path:
            write_rows(dataset(), own, name)
            return own

        source: Path = on_leader(write)
        visible = all((source / file).is_file() for file in FILES)
        if not all(group.gather(visible)):
            for file in FILES:
                _copy(source / file, None if visible else own / file, on_leader)
        if visible and source != own:
            # The leader's files go when it drops them, and a link keeps them for this worker.
            try:
                for file in FILES:
                    (own / file).hardlink_to(source / file)
            except OSError:
                own = source
        rows = owning(own, cleanup.pop_all())
        group.gather(None)
        return rows


def on_first_worker(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0, and give every worker its result or its failure."""
    if group.world_size() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if group.rank() == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = as_failure(error, "Worker 0")
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def _copy(source: Path, target: Path | None, on_leader: OnLeader) -> None:
    offset = 0

    def read() -> bytes:
        with source.open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    while True:
        chunk = on_leader(read)
        if target is not None:
            with writing(target), target.open("ab") as file:
                file.write(chunk)
        if not chunk:
            return
        offset += len(chunk)
