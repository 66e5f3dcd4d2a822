"""metrics.jsonl: a line for each step and for each evaluation, each exactly once."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from isotrain.config.resolved import CustomRecipe, ResolvedRecipe
from isotrain.runs.retrying import retried
from isotrain.runs.storage import Folder
from isotrain.system.files import sync, writing

METRICS = "metrics.jsonl"


class MetricsLog:
    """Appends to the file on a disk. On an object store, it uploads the file at each checkpoint."""

    def __init__(self, folder: Folder, last_step: int, last_evaluation: int) -> None:
        """Drop the lines after `last_step` and `last_evaluation`, as that work will be redone."""
        self._folder = folder
        records = [
            record
            for record in read_metrics(folder)
            if record["step"] <= (last_step if "loss" in record else last_evaluation)
        ]
        self.tokens_kept = sum(record.get("tokens", 0) for record in records)
        """The tokens of the steps that were logged before this start."""
        kept = list(map(_line, records))
        folder.write(METRICS, b"".join(kept))
        self._path = folder.local_path / METRICS if folder.local_path else None
        self._lines = [] if self._path else kept
        self._size = sum(map(len, kept))

    def append(self, record: dict[str, Any]) -> None:
        if self._path is None:
            self._lines.append(_line(record))
            return
        line = _line(record)
        with writing(self._path):
            retried(partial(_write_at, self._path, self._size, line))
        self._size += len(line)

    def make_durable(self) -> None:
        if self._path is None:
            self._folder.write(METRICS, b"".join(self._lines.copy()))
            return
        with writing(self._path):
            retried(partial(sync, self._path))


def read_metrics(folder: Folder) -> Iterator[dict[str, Any]]:
    for line in folder.read(METRICS).splitlines() if folder.has(METRICS) else []:
        try:
            yield json.loads(line)
        except ValueError:
            continue  # A crash can leave half a line, for a step that no checkpoint holds.


def read_recent(folder: Folder, steps: int) -> list[dict[str, Any]]:
    """Every evaluation and the last `steps` steps. A long run's other lines are not parsed."""
    lines = folder.read(METRICS).splitlines() if folder.has(METRICS) else []
    found = []
    for line in reversed(lines):
        if steps > 0 or b'"loss"' not in line:
            with suppress(ValueError):
                found.append(json.loads(line))
                steps -= "loss" in found[-1]
    return found[::-1]


def metrics_at(folder: Folder, step: int) -> dict[str, Any]:
    """A step's training loss, and its evaluation if it had one."""
    return {
        name: value
        for record in read_metrics(folder)
        if record["step"] == step
        for name, value in record.items()
        if name == "loss" or name.startswith("eval_")
    }


def with_tokens_seen(records: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Add `tokens_seen` to the steps that an older release logged without it."""
    seen = 0
    for record in records:
        if "tokens" in record:
            seen = record.setdefault("tokens_seen", seen + record["tokens"])
        yield record


def counted_unit(recipe: ResolvedRecipe) -> str:
    """What `tokens` counts. Without row_length, each row of a user's model counts as one."""
    return "row" if isinstance(recipe, CustomRecipe) and recipe.micro_batch_size else "token"


def as_strict_json(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so use None. Constant predictions give a NaN correlation."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def _write_at(path: Path, offset: int, line: bytes) -> None:
    """Unlike appending, this can be repeated, and it leaves no half line on a full disk."""
    try:
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(line)
    except OSError:
        with suppress(OSError):
            os.truncate(path, offset)
        raise


def _line(record: dict[str, Any]) -> bytes:
    return (json.dumps(as_strict_json(record)) + "\n").encode()
