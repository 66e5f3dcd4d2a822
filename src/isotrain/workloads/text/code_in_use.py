"""What a run records of the remote code that it ran, and what it asks of a later start."""

from collections.abc import Mapping

from isotrain.config.resolved import TextRecipe
from isotrain.errors import InputError
from isotrain.models.auto_maps import UntrustedCodeError, names_code
from isotrain.models.remote_code import Code, code_of
from isotrain.models.source import Source
from isotrain.runs.checkpoints import digest
from isotrain.runs.record import BLUEPRINT, RunRecord
from isotrain.workloads.text.tasks.base import Task

_KEY = "code"
_UNUSED = (
    "{} comes with Python code, which is not run: transformers' own classes are used. If it needs "
    "that code, add --trust-remote-code."
)


def fingerprints(task: Task) -> dict[str, str]:
    """Empty without remote code. The model's own fingerprint is the same with and without it."""
    return {_KEY: digest([code.digest for code in used])} if (used := _used(task)) else {}


def revisions(task: Task) -> dict[str, str] | None:
    return {name: commit for code in _used(task) for name, commit in code.revisions.items()} or None


def earlier_revisions(previous: RunRecord | None) -> dict[str, str] | None:
    recipe = previous and previous.recipe
    return recipe.code_revisions if isinstance(recipe, TextRecipe) else None


def require_permission(previous: RunRecord | None, *, trusted: bool) -> None:
    if previous and _KEY in previous.fingerprints and not trusted:
        raise UntrustedCodeError(
            f"The run was trained with Python code that comes with {previous.recipe.model} or its "
            "tokenizer, and a run's folder never permits such code. To run it again, add "
            "--trust-remote-code."
        )


def require_unchanged(
    previous: RunRecord | None, now: Mapping[str, str | None], task: Task
) -> None:
    """Another model is reported with the run's other settings."""
    before = previous.fingerprints if previous else now
    if before["model"] != now["model"] or before.get(_KEY) == now.get(_KEY):
        return
    if _KEY not in before:
        raise InputError(
            "The run was trained with transformers' own classes, and not with the code that comes "
            "with its model. To go on with it, drop --trust-remote-code."
        )
    raise InputError(
        f"The model's code ({_files(task) or 'now none'}) has changed since the run began. Restore "
        f"it from the copy in the run's {BLUEPRINT} folder, or train in a new --output-dir."
    )


def describe(task: Task, model: Source) -> str | None:
    if files := _files(task):
        return f"Running the model's code in {files}."
    in_tokenizer = "auto_map" in getattr(task.tokenizer, "init_kwargs", {})  # From --tokenizer.
    return describe_unused(model) or (_UNUSED.format("The tokenizer") if in_tokenizer else None)


def describe_unused(model: Source) -> str | None:
    return _UNUSED.format(model.name) if not model.code and names_code(model.folder) else None


def _used(task: Task) -> list[Code]:
    return [code for part in (task.config, task.tokenizer) if (code := code_of(part))]


def _files(task: Task) -> str:
    return ", ".join(sorted({name for code in _used(task) for name in code.files}))
