"""Keep a model that has had a dozen steps from replacing the user's own on the hub."""

from types import ModuleType
from typing import Any, NoReturn

from isotrain.checks.audit.observing.patching import when_imported, wrap
from isotrain.checks.audit.observing.progress import Progress

_UPLOADS = ("create_repo", "create_commit", "upload_file", "upload_folder", "upload_large_folder")


def refuse_uploads(progress: Progress) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        progress.refuse(
            "The script uploads to the Hugging Face hub, and was stopped before it did. Turn "
            "that off for the audit, as with push_to_hub=False."
        )

    def patch(hub: ModuleType) -> None:
        for owner in (hub, hub.HfApi):
            for name in _UPLOADS:
                if hasattr(owner, name):
                    wrap(owner, name, refuse)

    when_imported("huggingface_hub.hf_api", patch)
