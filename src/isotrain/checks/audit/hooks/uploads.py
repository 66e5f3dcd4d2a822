"""Stop uploads to the hub, where a barely trained model could replace the user's real one."""

from types import ModuleType
from typing import Any, NoReturn

from isotrain.checks.audit.hooks.patching import when_imported, wrap
from isotrain.checks.audit.hooks.state import WorkerState

_UPLOADS = ("create_repo", "create_commit", "upload_file", "upload_folder", "upload_large_folder")


def refuse_uploads(state: WorkerState) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        state.refuse(
            "The script uploads to the Hugging Face hub, and was stopped before it did. Turn "
            "uploads off for the audit, for example with push_to_hub=False."
        )

    def patch(hub: ModuleType) -> None:
        for owner in (hub, hub.HfApi):
            for name in _UPLOADS:
                if hasattr(owner, name):
                    wrap(owner, name, refuse)

    when_imported("huggingface_hub.hf_api", patch)
