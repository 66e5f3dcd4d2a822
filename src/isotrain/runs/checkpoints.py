"""A run's checkpoints: their manifests, their checksums and how many are kept."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NotRequired, TypedDict

from isotrain.errors import InputError
from isotrain.runs.storage import Folder

FORMAT_VERSION = 2
MANIFEST = "manifest.json"


class DamagedCheckpointError(InputError):
    def __init__(self, folder: Folder, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}.")
        self._arguments = folder, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


class FileEntry(TypedDict):
    bytes: int
    header_bytes: NotRequired[int]
    sha256: str
    """Of the header, which holds the data's checksums. In format 1 it is of the whole file."""


@dataclass(frozen=True)
class EvaluationState:
    """What a checkpoint stores besides the weights, the optimiser state and the step."""

    best_step: int | None = None
    best_value: float | None = None
    evaluations_since_best: int = 0
    evaluation_owed: bool = False
    """The run was stopped during this step's evaluation, so a resume starts by repeating it."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    step: int
    recipe_fingerprint: str
    evaluation_state: EvaluationState
    files: dict[str, FileEntry]
    optimizer_steps: dict[str, int]

    @property
    def identity(self) -> str:
        """A hash that tells it from every other checkpoint, wherever it is kept."""
        return digest([self.recipe_fingerprint, self.step, self.files])

    @classmethod
    def open(cls, folder: Folder) -> "Checkpoint":
        try:
            manifest = json.loads(folder.read(MANIFEST))
            checksum = manifest.pop("sha256")
        except FileNotFoundError:
            reason = f"it has no {MANIFEST}, so its save was not finished"
            raise DamagedCheckpointError(folder, reason) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedCheckpointError(folder, f"{MANIFEST} can't be parsed") from None
        if checksum != digest(manifest):
            raise DamagedCheckpointError(folder, f"{MANIFEST} doesn't match its checksum")
        require_known_format(manifest.pop("format_version"), folder)
        if not all(re.fullmatch(r"[\w-]+\.safetensors", name) for name in manifest["files"]):
            raise DamagedCheckpointError(folder, f"{MANIFEST} names a file outside the folder")
        return cls(folder, evaluation_state=EvaluationState(**manifest.pop("standing")), **manifest)


@dataclass(frozen=True)
class Checkpoints:
    folder: Folder
    recipe_fingerprint: str
    damaged_steps: set[int] = field(default_factory=set)
    """Steps that failed verification. `prune` doesn't count them among the checkpoints to keep."""
    require_lock: Callable[[], None] = lambda: None
    """Raises if the run no longer owns its folder. It is called before each kind of change."""

    def folder_of(self, step: int) -> Folder:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """The step of every checkpoint folder, valid or not, oldest first."""
        matches = (re.fullmatch(r"step-([1-9]\d*)", name) for name in self.folder.names())
        return sorted(int(match[1]) for match in matches if match)

    def complete_steps(self) -> list[int]:
        """The steps whose save was finished. Their files are not verified."""
        return [step for step in self.steps() if self.folder_of(step).has(MANIFEST)]

    def open(self, step: int) -> Checkpoint:
        checkpoint = Checkpoint.open(self.folder_of(step))
        if checkpoint.recipe_fingerprint != self.recipe_fingerprint:
            raise DamagedCheckpointError(checkpoint.folder, "it comes from a different recipe")
        if checkpoint.step != step:
            raise DamagedCheckpointError(checkpoint.folder, f"it holds step {checkpoint.step}")
        return checkpoint

    def remove_unfinished(self) -> None:
        """Free the space that killed saves take up. Nobody may be saving."""
        self.require_lock()
        for step in set(self.steps()) - set(self.complete_steps()):
            self.folder.remove(self.folder_of(step).name)
        self.folder.abort_uploads()

    def abandon(self, step: int) -> None:
        """Remove what a failed save wrote, but not an earlier checkpoint of the same step."""
        self.require_lock()
        try:
            self._remove_others(step, self.open(step).files)
        except DamagedCheckpointError:
            self._remove(step)

    def commit(
        self,
        step: int,
        state: EvaluationState,
        files: dict[str, FileEntry],
        optimizer_steps: dict[str, int],
    ) -> None:
        """Write the manifest. Until it exists, the folder doesn't count as a checkpoint."""
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "recipe_fingerprint": self.recipe_fingerprint,
            "standing": asdict(state),
            "files": dict(sorted(files.items())),
            "optimizer_steps": dict(sorted(optimizer_steps.items())),
        }
        self.require_lock()
        self.folder_of(step).write_json(MANIFEST, manifest | {"sha256": digest(manifest)})
        self.damaged_steps.discard(step)
        self._remove_others(step, files)

    def prune(self, newest: int, keep: int) -> None:
        """Delete all but the last `keep` checkpoints up to `newest`, and the best-scoring ones."""
        earlier = [step for step in self.steps() if step <= newest]
        latest: list[Checkpoint] = []
        for step in reversed(earlier):
            if len(latest) < keep and step not in self.damaged_steps:
                with suppress(DamagedCheckpointError):
                    latest.append(self.open(step))
        kept = {step for c in latest for step in (c.step, c.evaluation_state.best_step)}
        for step in set(earlier) - kept - {newest}:
            self.require_lock()
            self._remove(step)

    def _remove(self, step: int) -> None:
        # Remove the manifest first, so that a half-removed checkpoint never looks valid.
        self.folder_of(step).remove(MANIFEST)
        self.folder.remove(self.folder_of(step).name)

    def _remove_others(self, step: int, files: dict[str, FileEntry]) -> None:
        for stale in set(self.folder_of(step).names()) - {MANIFEST, *files}:
            self.folder_of(step).remove(stale)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def require_known_format(version: object, folder: Folder) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{folder} has format {version}, and this isotrain reads formats up to "
            f"{FORMAT_VERSION}. Upgrade isotrain to open it."
        )
