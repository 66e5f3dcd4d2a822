"""The output folder: what it may hold, its lock, and how it becomes a finished corpus."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pydantic import ValidationError

from isotrain.corpus.manifest import MANIFEST, UNFINISHED, Manifest
from isotrain.errors import InputError
from isotrain.events import Listener
from isotrain.runs.lock import LOCK, hold, require_held
from isotrain.runs.storage import PARTIAL, Folder

WORK = ".work"
"""Holds a receipt for each finished piece, until the manifest replaces them."""
_HOLDER = f"{WORK}/holder"
_SHARD = re.compile(r"\d{5,}-\d{5,}-[0-9a-f]{16}(_\d+)?\.bin")
_EXPLANATION = b"This corpus is not whole yet. Run the same `isotrain prepare` command again.\n"


def finished_corpus(folder: Folder) -> Manifest | None:
    """Return the folder's manifest, if it has one. Refuse a folder that holds anything else."""
    if folder.has(""):
        raise InputError(f"--output {folder} is a file. Name a new folder.")
    names = folder.names()
    if MANIFEST in names:
        try:
            manifest = Manifest.model_validate_json(folder.read(MANIFEST))
        except ValidationError:
            raise _not_ours(folder, MANIFEST) from None
        if missing := sorted({shard.name for shard in manifest.shards}.difference(names)):
            raise InputError(
                f"The corpus in {folder} has lost its shard {missing[0]}. Restore that, or remove "
                "the folder and prepare it again."
            )
        return manifest
    for name in names:
        if not _is_temporary(name) and not (UNFINISHED in names and _SHARD.fullmatch(name)):
            raise _not_ours(folder, name)
    return None


def has_leftovers(folder: Folder) -> bool:
    """Whether a kill came between the manifest and the end."""
    return any(map(_is_temporary, folder.names()))


@dataclass(frozen=True)
class Output:
    """A locked folder. It can be sent to workers."""

    folder: Folder
    token: str

    def begin(self) -> None:
        self.folder.write(UNFINISHED, _EXPLANATION)
        self.folder.write(_HOLDER, self.token.encode())

    def require_held(self) -> None:
        """Stops a worker that has outlived its driver, or that sees another folder."""
        require_held(self.folder, self.token, _HOLDER)

    def finish(self, manifest: Manifest) -> None:
        self.require_held()
        wanted = {shard.name for shard in manifest.shards}
        for name in self.folder.names():
            if _SHARD.fullmatch(name) and name not in wanted:  # From other rows or options.
                self.folder.remove(name)
        self.folder.write(MANIFEST, manifest.model_dump_json(indent=1).encode() + b"\n")
        self.tidy()

    def tidy(self) -> None:
        self.folder.abort_uploads()
        for name in self.folder.names():
            # A lease removes its own file. Once there is a manifest, nobody needs the lock.
            if _is_temporary(name) and (name != LOCK or self.folder.local_path):
                self.folder.remove(name)


@contextmanager
def locked(folder: Folder, emit: Listener) -> Iterator[Output]:
    with ExitStack() as stack:
        try:
            token = stack.enter_context(hold(folder, emit, on_lost=lambda: None))
        except InputError as error:
            raise InputError(str(error).replace("--output-dir", "--output")) from None
        yield Output(folder, token)


def _is_temporary(name: str) -> bool:
    return name in (LOCK, WORK, UNFINISHED) or name.startswith(PARTIAL)


def _not_ours(folder: Folder, name: str) -> InputError:
    return InputError(
        f"--output {folder} holds {name}, which is no part of a corpus. Name a new or empty folder."
    )
