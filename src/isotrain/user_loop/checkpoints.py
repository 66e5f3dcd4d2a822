"""The checkpoints that a launched function reports. Each is complete once it has a manifest."""

import json
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from isotrain.errors import InputError, RunError
from isotrain.events import Listener, Notice
from isotrain.runs.retrying import retried
from isotrain.runs.storage import PARTIAL, Folder
from isotrain.system.files import sync, writing
from isotrain.system.scratch import scratch_folder
from isotrain.workers import group

MANIFEST = ".isotrain-report.json"
_NAME = re.compile(r"checkpoint-(\d+)")

History = list[dict[str, Any]]


@dataclass(frozen=True)
class StoredCheckpoint:
    folder: Folder
    file_bytes: dict[str, int]
    history: History
    """Every report up to the one that came with this checkpoint."""

    def download(self, destination: Path) -> Path:
        with writing(destination):
            for subfolder in {name.rpartition("/")[0] for name in self.file_bytes}:
                source = self.folder / subfolder if subfolder else self.folder
                source.download(destination / subfolder)
        return destination


class Checkpoints:
    def __init__(
        self,
        folder: Folder,
        keep: int | None,
        emit: Listener,
        require_lock: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder, self._keep, self._emit = folder, keep, emit
        self._require_lock = require_lock
        self._notices: set[str] = set()

    def newest(self) -> StoredCheckpoint | None:
        for number in reversed(self._numbers()):
            folder = self._folder / _name(number)
            if not folder.has(MANIFEST):
                continue
            try:
                stored = StoredCheckpoint(folder, **json.loads(folder.read(MANIFEST)))
                for name, size in stored.file_bytes.items():
                    if not folder.has(name) or folder.size(name) != size:
                        raise ValueError(f"{name} is missing or has the wrong size")
            except (ValueError, TypeError) as error:
                self._notify_once(f"Skipping the checkpoint {folder}, which is damaged: {error}.")
            else:
                return stored
        return None

    def save(self, source: Path | None, history: History) -> Folder:
        """Merge every worker's `source` into a new checkpoint. All workers call it together."""
        own: dict[str, Path] = {}

        @_naming_the_worker()
        def list_files() -> tuple[dict[str, tuple[int, str]], int]:
            own.update(_files_in(source) if source else {})
            host = socket.gethostname()
            listing = {
                name: (file.stat().st_size, f"{host}:{file.resolve()}")
                for name, file in own.items()
            }
            return listing, self._next_number() if group.rank() == 0 else 0

        listings, numbers = zip(*group.on_every_worker(list_files), strict=True)
        owners = {name: rank for rank in reversed(range(len(listings))) for name in listings[rank]}
        if not owners:
            raise InputError("The reported checkpoint is empty. Write its files first.")
        repeated = {
            name
            for listing in listings
            for name in listing
            if listing[name] != listings[owners[name]][name]
        }
        final = self._folder / _name(numbers[0])
        # Locally, write under a temporary name and then rename. An object store can't rename.
        staging = self._folder / f"{PARTIAL}{final.name}" if final.local_path else final

        @_naming_the_worker()
        def upload() -> dict[str, str]:
            _upload({name: own[name] for name in own if owners[name] == group.rank()}, staging)
            return {name: _digest(own[name]) for name in repeated & own.keys()}

        sizes = {name: listings[rank][name][0] for name, rank in sorted(owners.items())}
        try:
            self._warn_of_conflicts(group.on_every_worker(upload), owners)
            group.on_first_worker(lambda: self._commit(staging, final, sizes, history))
        except RunError:
            with suppress(RunError):
                group.on_first_worker(self._remove_unfinished)
            raise
        return final

    def _next_number(self) -> int:
        self._remove_unfinished()
        return max(self._numbers(), default=0) + 1

    def _remove_unfinished(self) -> None:
        self._require_lock()
        for name in self._folder.names():
            unfinished = _NAME.fullmatch(name) and not self._folder.local_path
            if name.startswith(PARTIAL) or (unfinished and not (self._folder / name).has(MANIFEST)):
                self._folder.remove(name)
                (self._folder / name).abort_uploads()

    def _commit(
        self, staging: Folder, final: Folder, sizes: dict[str, int], history: History
    ) -> None:
        self._require_lock()
        staging.write(MANIFEST, json.dumps({"file_bytes": sizes, "history": history}).encode())
        if staging.local_path and final.local_path:
            with writing(final):
                retried(partial(staging.local_path.rename, final.local_path))
                sync(final.local_path.parent)
        if self._keep:
            ours = [n for n in self._numbers() if (self._folder / _name(n)).has(MANIFEST)]
            for number in ours[: -self._keep]:
                self._require_lock()
                (self._folder / _name(number)).remove(MANIFEST)
                self._folder.remove(_name(number))

    def _warn_of_conflicts(self, digests: list[dict[str, str]], owners: dict[str, int]) -> None:
        for rank, files in enumerate(digests):
            for name, digest in files.items():
                if digest != digests[owners[name]][name]:
                    self._notify_once(
                        f"Workers {owners[name]} and {rank} reported different files called "
                        f"{name}, and only worker {owners[name]}'s is kept. To keep both, put "
                        "the rank in the name."
                    )
                    return

    def _numbers(self) -> list[int]:
        matches = filter(None, map(_NAME.fullmatch, self._folder.names()))
        return sorted(int(match[1]) for match in matches if match[0] == _name(int(match[1])))

    def _notify_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self._emit(Notice(text))


@contextmanager
def _naming_the_worker() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Worker {group.rank()} can't store the checkpoint: {error}.") from error


def _name(number: int) -> str:
    return f"checkpoint-{number:06}"


def _files_in(source: Path) -> dict[str, Path]:
    if not source.is_dir():
        raise InputError(
            f"The reported checkpoint {source} is not a folder on worker {group.rank()}'s "
            "machine. Save into a folder and report that, or pass checkpoint=None on this worker."
        )
    files = (file for file in source.rglob("*") if file.is_file() and file.name != MANIFEST)
    return {file.relative_to(source).as_posix(): file for file in files}


def _upload(files: dict[str, Path], target: Folder) -> None:
    with scratch_folder() as links:  # `Folder.upload` takes a whole folder.
        for name, file in files.items():
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            (links / name).symlink_to(file.absolute())
        target.upload(links)


def _digest(file: Path) -> str:
    return Folder(str(file.parent)).sha256(file.name)
