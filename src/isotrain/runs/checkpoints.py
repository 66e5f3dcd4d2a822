"""A run's checkpoints: their manifests, their checksums and how many are kept."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from isotrain.errors import InputError
from isotrain.runs.storage import Folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_FILES_AT_ONCE = 4


class DamagedCheckpointError(InputError):
    def __init__(self, folder: Folder, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}.")
        self._arguments = folder, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


class FileEntry(TypedDict):
    bytes: int
    sha256: str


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

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Verify the checksums of every `shares`-th file, starting with file number `share`."""
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:  # Hashing releases the GIL.
            list(threads.map(self._verify_file, sorted(self.files)[share::shares]))

    def _verify_file(self, name: str) -> None:
        entry = self.files[name]
        try:
            size = self.folder.size(name)
        except FileNotFoundError:
            raise DamagedCheckpointError(self.folder, f"{name} is missing") from None
        if size != entry["bytes"]:
            reason = f"{name} has {size} bytes and should have {entry['bytes']}"
            raise DamagedCheckpointError(self.folder, reason)
        if self.folder.sha256(name) != entry["sha256"]:
            raise DamagedCheckpointError(self.folder, f"{name} doesn't match its checksum")


@dataclass(frozen=True)
class Checkpoints:
    folder: Folder
    recipe_fingerprint: str
    damaged_steps: set[int] = field(default_factory=set)
    """Steps that failed verification. `prune` doesn't count them among the checkpoints to keep."""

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
        folder = self.folder_of(step)
        folder.write_json(MANIFEST, manifest | {"sha256": digest(manifest)})
        self.damaged_steps.discard(step)
        for stale in set(folder.names()) - {MANIFEST, *files}:
            folder.remove(stale)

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
            # Remove the manifest first, so that a half-removed checkpoint never looks valid.
            self.folder_of(step).remove(MANIFEST)
            self.folder.remove(self.folder_of(step).name)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def require_known_format(version: object, folder: Folder) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{folder} has format {version}, and this isotrain reads format {FORMAT_VERSION}. "
            "Upgrade isotrain to open it."
        )
