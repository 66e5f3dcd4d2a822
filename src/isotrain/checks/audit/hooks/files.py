"""Keep the script from changing files that were there before the audit."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from isotrain.checks.audit.hooks.patching import Call, when_imported, wrap
from isotrain.checks.audit.hooks.state import WorkerState

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TMPDIR")
_CHANGING = {  # For each audit event, the positions of its (path, dir_fd) arguments.
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "shutil.rmtree": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
}
_CREATING = {"os.mkdir": (0, 2), "os.symlink": (1, 2), "os.link": (1, 3)}


class FileGuard:
    def __init__(self, state: WorkerState) -> None:
        self._state, self._spec = state, state.spec
        free = [self._spec.scratch, Path.home() / ".cache", Path.home() / "Library/Caches"]
        free += [Path(os.environ[name]) for name in _CACHES if os.environ.get(name)]
        self._free = [folder.resolve() for folder in (*free, Path("/dev"), Path("/proc"))]

    def install(self) -> None:
        sys.addaudithook(self._on_event)
        # These two write from compiled code, which raises no audit event.
        wrap(torch, "save", partial(self._save, "f"))
        when_imported("safetensors.torch", self._guard_safetensors)

    def _guard_safetensors(self, module: ModuleType) -> None:
        wrap(module, "serialize_file", partial(self._save, "filename"))

    def _save(self, parameter: str, save: Call, *args: Any, **kwargs: Any) -> Any:
        self._before_writing(args[1] if len(args) > 1 else kwargs.get(parameter))
        return save(*args, **kwargs)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" and arguments[2] & _WRITING) or event == "os.truncate":
            self._before_writing(arguments[0])
        elif event in _CHANGING:
            for place, folder in _CHANGING[event]:
                path = _entry(arguments[place]) if arguments[folder] in (None, -1) else None
                if path and (place or os.path.lexists(path)):  # A rename's target may be new.
                    self._before_changing(path)
        elif event in _CREATING:
            place, folder = _CREATING[event]
            path = _entry(arguments[place]) if arguments[folder] in (None, -1) else None
            if path and not os.path.lexists(path):
                self._before_changing(path)

    def _before_writing(self, file: Any) -> None:
        if (path := _entry(file)) is None or path.is_relative_to("/dev"):
            return
        if path.is_symlink() and path.is_file() and path.is_relative_to(self._spec.scratch):
            copy = path.with_name(f".{os.getpid()}.copy")
            shutil.copyfile(path, copy)
            copy.replace(path)
        path = path.resolve()
        if not path.exists() or (path.is_file() and not path.name.endswith(".lock")):
            self._before_changing(path)

    def _before_changing(self, path: Path) -> None:
        if "__pycache__" in path.parts or any(map(path.is_relative_to, self._free)):
            return
        listing = self._spec.created
        if not os.path.lexists(path):
            with listing.open("a") as created:
                created.write(f"{path}\0")
            return
        names = listing.read_text().split("\0") if listing.exists() else []
        if not any(map(path.is_relative_to, filter(None, names))):
            self._state.refuse(
                f"The script was stopped before it changed {path}. Give it a relative output path "
                "inside the current folder, or give it {scratch}."
            )


def _entry(file: Any) -> Path | None:
    """Return the absolute path of `file`, following links in its parents but not in its name."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    path = Path(os.fsdecode(file))
    return path.parent.resolve() / path.name
