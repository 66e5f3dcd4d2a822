"""run.json: a run's recipe, status and results."""

import platform
import re
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, SerializeAsAny, ValidationError, field_validator

from isotrain.config.options import flag
from isotrain.config.reading import Reading
from isotrain.config.recipe import Columns
from isotrain.config.resolved import NO_PLAN, ResolvedRecipe, WeightPlan, parse_recipe
from isotrain.errors import InputError, RunError
from isotrain.runs import lock
from isotrain.runs.checkpoints import FORMAT_VERSION, Checkpoints, digest, require_known_format
from isotrain.runs.resume import CUT_SETTINGS, RESUMABLE_CHANGES, WAS_NOW, changed_settings
from isotrain.runs.storage import PARTIAL, Folder

RECORD = "run.json"
MODEL = "model"
ADAPTER = "adapter"
BLUEPRINT = "blueprint"
LOGS = "logs"
LAUNCH_MARKER = ".invocation"
"""A folder of `isotrain.launch` has this file, and no record."""
WEIGHTS = "model.safetensors"
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
READING_VERSION = 2
"""Raised when the same data and options can give other examples than they did before."""

# These say where to find an input. Its content is fingerprinted instead, so a resumed run may use a
# moved file or a renamed column.
LOCATIONS = {"model", "revision", "tokenizer", "chat_template", "train_data", "eval_data"}
LOCATIONS |= {"mix", "branch_from", *Columns.model_fields}
_LIBRARIES = (
    "isotrain",
    "torch",
    "transformers",
    "tokenizers",
    "peft",
    "numpy",
    "deepspeed",
    "ray",
)


class LayoutUse(BaseModel):
    first_step: int
    workers: int
    strategy: str
    launcher: str
    device: str
    threads_per_worker: int
    hardware: str = ""
    micro_batch_tokens: int | None = None
    min_micro_batches: int | None = None
    numerics_version: int | None = None
    """A resume may change these in the recipe, so each start keeps its own."""
    versions: dict[str, str]


class SourceUse(BaseModel):
    """A source of training rows, with all that its order depends on."""

    name: str
    content: str
    rows: int
    weight: float = 1.0
    """0 if only a branch's parent used it."""
    span_rows: int | None = None
    order: int = 0
    """Each source of a run has its own number, from which its order is seeded."""
    drawn: int = 0
    """The rows that it had given by the step `mixed_after`, over all epochs."""


class Origin(BaseModel):
    """The checkpoint that a branch starts from."""

    checkpoint: str
    identity: str
    step: int
    tokens: int
    """The tokens seen up to that step."""
    as_planned: bool = True
    """Whether every step up to there had the rate and the settings that the branch gives it."""


class Start(BaseModel):
    """How a run was last started. None of this is part of the recipe."""

    machine: str = ""
    """See `liveness.this_machine`."""
    directory: str | None = None
    """The working directory, against which the recipe's relative paths were read."""
    options: dict[str, Any] = {}
    """The layout and bookkeeping options that were given, without credentials."""
    path_lists: dict[str, Any] = {}
    """`train_data` or `eval_data`, if it has a list of paths, which the recipe only mentions."""
    hub_names: list[str] = []
    """The recipe's locations that were names on the hub. A relative path can look like one."""


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    status: Literal["running", "stopped", "failed", "finished"] = "running"
    """A killed run goes on saying "running". To show a run's state, ask `liveness.state_of`."""
    failure: str | None = None
    """Why it failed, without credentials."""
    diverged: bool = False
    """Whether that was a step that is not finite, which a resume would meet again."""
    fingerprint: str = ""
    """Ties checkpoints to this run's recipe. Fixed when the run starts."""
    recipe: Annotated[SerializeAsAny[ResolvedRecipe], BeforeValidator(parse_recipe)]
    defaulted: list[str]
    """The settings that isotrain chose. A resume keeps their values even if defaults change."""
    fingerprints: dict[str, str | None]
    reading_version: int = 1
    """The `READING_VERSION` under which the data had these fingerprints."""
    reading: dict[str, Any] = {}
    """The options that the data was read with, for a branch or a replay to use again."""
    sources: list[SourceUse] = []
    """Older runs list none."""
    mixed_after: int | None = None
    """The step after which rows come from a mixture of `sources`, and not epoch by epoch."""
    origin: Origin | None = None
    weight_plan: WeightPlan = NO_PLAN
    fixed_cut: str | None = None
    """Why the cut into micro-batches is part of the recipe, if the workers found that it is."""
    coupled: bool = False
    """Whether a built-in task's loss couples rows. Older runs left out the balance loss."""
    total_steps: int
    versions: dict[str, str]
    layouts: list[LayoutUse] = []
    invocation: str = ""
    """The lock's token. Workers check by it that they see the folder, and that it is theirs."""
    start: Start | None = None
    """Older runs have none."""
    base_model: str | None = None
    """The model on the hub that the weights descend from, if that was known at the start."""
    higher_is_better: bool | None = None
    """Which way the recipe's `best_metric` improves. Older runs don't say."""
    final_step: int | None = None
    exported_step: int | None = None
    metrics: dict[str, Any] = {}
    sha256: dict[str, str] = {}
    """For a run with --exact, the checksum of each file of exported weights."""

    @field_validator("reading")
    @classmethod
    def _only_reading(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """These become options again, and a run's folder must not set others, such as trust."""
        return {name: value for name, value in stored.items() if name in Reading.model_fields}

    @property
    def ran_model_code(self) -> bool:
        """For telling the user only. Nothing in a run's folder may permit that again."""
        return "code" in self.fingerprints

    def compute_fingerprint(self) -> str:
        binding = self.recipe.model_dump(exclude=LOCATIONS | RESUMABLE_CHANGES)
        return digest(
            [binding, self.fingerprints, *([self.origin.identity] if self.origin else [])]
        )

    @property
    def first_step(self) -> int:
        return self.origin.step + 1 if self.origin else 1

    def is_on_hub(self, location: str) -> bool:
        pinned = location == self.recipe.model and getattr(self.recipe, "revision", None)
        named = self.start and location in self.start.hub_names
        return bool((pinned or named) and HUB_NAME.fullmatch(location))

    def is_relative(self, location: str) -> bool:
        return not (
            "://" in location or location.startswith(("/", "~")) or self.is_on_hub(location)
        )

    def locate(self, location: str) -> str:
        """Make a relative path or glob of the recipe absolute, if it is still where it was.

        Anything else is returned as it is: a URL, a name on the hub, a template.
        """
        directory = self.start and self.start.directory
        if not directory or not self.is_relative(location):
            return location
        with suppress(OSError, ValueError):  # A template may be too long for a file's name.
            path = Path(directory, location)
            if path.exists() or any(Path(directory).glob(re.sub(r"\*\*+(?!/)", "*", location))):
                return str(path)
        return location

    def differences(self, new: "RunRecord", form: str = WAS_NOW) -> dict[str, str]:
        """Describe each difference in `new`, by name. `form` takes a label and both values."""
        current = new.recipe.model_dump(exclude=LOCATIONS)
        # A recipe leaves out some settings when they are not set.
        left_out = self.recipe.model_dump(exclude=LOCATIONS).keys() - current.keys()
        current |= dict.fromkeys(sorted(left_out & type(new.recipe).model_fields.keys()))
        # A setting that this run doesn't have is compared only if the user gave it.
        known = self.recipe.model_fields_set | (current.keys() - new.defaulted)
        saved = {name: getattr(self.recipe, name, None) for name in known}
        if "micro_batch_tokens" in self.defaulted and new.recipe.micro_batch_tokens is None:
            saved.pop("micro_batch_tokens", None)  # Older runs recorded a default for it.
        lines = changed_settings(saved, current, _label, form)
        if not (self.has_fixed_cut or new.has_fixed_cut):
            lines = {name: line for name, line in lines.items() if name not in CUT_SETTINGS}
        for name in new.fingerprints | self.fingerprints:
            if self.fingerprints.get(name) != new.fingerprints.get(name):
                lines[name] = form.format(_label(name), self._describe(name), new._describe(name))
        origins = [record.origin for record in (self, new)]
        if len({origin and origin.identity for origin in origins}) > 1:
            places = (origin.checkpoint if origin else "not set" for origin in origins)
            lines["branch_from"] = form.format(flag("branch_from"), *places)
        return lines

    @property
    def has_fixed_cut(self) -> bool:
        # Runs from before version 3 seeded dropout by micro-batch, and don't record it.
        return self.fixed_cut is not None or self.recipe.numerics_version < 3

    def _describe(self, name: str) -> str:
        checksum = self.fingerprints.get(name)
        if name == "code" and checksum:
            return checksum[:10]
        # Rows held out of the training data have a checksum but no location.
        location = getattr(self.recipe, name, None) or "derived"
        if isinstance(location, dict):
            location = " ".join(f"{key}={value}" for key, value in location.items())
        return f"{location} (content {checksum[:10]})" if checksum else "not set"

    def checkpoints(self, folder: Folder) -> Checkpoints:
        require_lock = partial(lock.require_held, folder, self.invocation, RECORD)
        return Checkpoints(folder / "checkpoints", self.fingerprint, require_lock=require_lock)

    def save(self, folder: Folder) -> None:
        # An older run goes on in today's format, and older releases must then leave it alone.
        folder.write_json(RECORD, self.model_dump() | {"format_version": FORMAT_VERSION})


def read_record(folder: Folder) -> RunRecord | None:
    try:
        if not folder.has(RECORD):
            return None
        content = folder.read(RECORD)
    except RunError as error:
        raise InputError(str(error)) from None
    with suppress(ValidationError):
        require_known_format(_Versioned.model_validate_json(content).format_version, folder)
    try:
        return RunRecord.model_validate_json(content)
    except ValidationError:
        raise InputError(
            f"{folder / RECORD} is damaged, or was not written by isotrain. Restore it, or use "
            "another folder."
        ) from None


def require_record(folder: Folder) -> RunRecord:
    if record := read_record(folder):
        return record
    raise InputError(f"{folder} has no {RECORD}. Name the --output-dir of a run.")


def read_output_folder(folder: Folder) -> RunRecord | None:
    """The run in `folder`, or None if it is free. Refuses a folder that holds anything else."""
    if record := read_record(folder):
        return record
    if folder.local_path is not None and folder.local_path.is_file():
        raise InputError(f"--output-dir {folder} is a file. Name a new or empty folder.")
    ignorable = (lock.LOCK, PARTIAL, ".DS_Store", "lost+found")
    if others := [name for name in folder.names() if not name.startswith(ignorable)]:
        raise InputError(
            f"{folder} is not an isotrain run, and holds {others[0]!r}"
            f"{f' and {len(others) - 1} more' if others[1:] else ''}. Nothing was changed. "
            "Give --output-dir a new or empty folder."
        )
    return None


def weight_hashes(run: Folder) -> dict[str, str]:
    """Return the SHA-256 of each exported weights file, by file name."""
    names = [name for name in (run / MODEL).names() if name.endswith(".safetensors")]
    return {name: (run / MODEL).sha256(name) for name in names}


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


class _Versioned(BaseModel):
    format_version: int


def _label(name: str) -> str:
    if name == "code":
        return "the model's code"
    return (
        name if name in ("numerics_version", "device_type", "head_ids", "pooling") else flag(name)
    )
