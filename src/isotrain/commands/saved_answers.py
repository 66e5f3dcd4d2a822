"""Save predictions as they arrive, so that an interrupted `isotrain predict` can resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import filelock

from isotrain.data.cache import Tally
from isotrain.errors import InputError
from isotrain.runs.checkpoints import digest
from isotrain.system.files import writing
from isotrain.system.leases import Lease
from isotrain.system.scratch import cache_root
from isotrain.workloads.text.tasks.predicting import Answers


class SavedAnswers:
    """A file with a hash of the model, data and settings, then one JSON line for each chunk."""

    def __init__(self, path: Path, identity: str) -> None:
        self._path = path
        self.chunks = 0
        header = f"{identity}\n".encode()
        with writing(path), path.open("a+b") as file:
            file.seek(0)
            valid_bytes = len(header) if file.readline() == header else 0
            for line in file if valid_bytes else ():
                if not line.endswith(b"}\n") or b"\0" in line:
                    break
                valid_bytes += len(line)
                self.chunks += 1
            file.truncate(valid_bytes)
            file.write(b"" if valid_bytes else header)

    def replay(self) -> Iterator[Answers]:
        with self._path.open("rb") as file:
            for stored in map(json.loads, islice(file, 1, self.chunks + 1)):
                yield Answers(stored["columns"], Tally(**stored["tally"]))

    def add(self, answers: Answers) -> Answers:
        with writing(self._path), self._path.open("ab") as file:
            file.write(json.dumps(asdict(answers)).encode() + b"\n")
        return answers


@contextmanager
def saved_answers(destination: str, identity: object) -> Iterator[SavedAnswers]:
    """Open the saved predictions for `destination`. Discard them if `identity` has changed."""
    path = cache_root() / "predictions" / f"{digest(destination)[:32]}.jsonl"
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path.with_suffix(".lock")).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another prediction is writing {destination}. Wait for it, or choose another --output."
        ) from None
    with lock, Lease(path, destination):
        yield SavedAnswers(path, digest(identity))
        path.unlink()  # Reached only if the prediction succeeded.
