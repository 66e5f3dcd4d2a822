"""What workers compare of a Hugging Face model and its tokens, before they use them."""

import json
from pathlib import Path
from typing import Any

from isotrain.data.cache import TokenCache
from isotrain.models.needed_files import weight_files
from isotrain.models.remote_code import code_of
from isotrain.runs.checkpoints import digest
from isotrain.system.digests import digests
from isotrain.workers.agreement import content
from isotrain.workloads.text.tasks.base import Task


def model_facts(task: Task, weights: Path | None) -> dict[str, object]:
    """The files are hashed whole, so this covers frozen weights and a damaged download too."""
    config = json.loads(task.config.to_json_string(use_diff=False), object_hook=_without_path)
    facts: dict[str, object] = {"the tokenizer": content(task.tokenizer_fingerprint)}
    if weights is not None:
        facts["the model's weights"] = content(digest(digests(weight_files(weights))))
    if code := code_of(task.config):
        facts["the model's code"] = content(code.digest)
    return facts | {f"the config's {name}": value for name, value in config.items()}


def describe_tokens(folder: Path) -> str:
    """Hash the bytes on disk, which may no longer be those that the cache's summary describes."""
    summary = TokenCache(folder).summary
    files = [folder / name for name in summary.file_bytes if not name.startswith("_")]
    return f"{summary.examples:,} examples, {content(digest(digests(files)))}"


def _without_path(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "_name_or_path"}
