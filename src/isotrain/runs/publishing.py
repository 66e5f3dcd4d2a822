"""Copy folders of local files into a run folder, which may be on a disk or at a URL."""

import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from isotrain.errors import IsotrainError
from isotrain.runs.record import LOGS
from isotrain.runs.retrying import retried
from isotrain.runs.storage import PARTIAL, Folder
from isotrain.system.files import sync, writing
from isotrain.system.scratch import scratch_folder


def publish(destination: Folder, write: Callable[[Path], object]) -> None:
    """Call `write` on a staging folder, then move it to `destination` once it is complete.

    After a storage error that may pass, `write` is called again on an empty folder.
    """
    if destination.local_path is not None:
        with writing(destination):
            retried(partial(_publish_on_disk, destination.local_path, write))
        return
    with scratch_folder() as staging:
        with writing(staging):
            write(staging)
        destination.upload(staging, last="config.json")


def _publish_on_disk(destination: Path, write: Callable[[Path], object]) -> None:
    staging = destination.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        staging.mkdir(parents=True)
        write(staging)
        for file in filter(Path.is_file, staging.rglob("*")):
            # safetensors makes its files private, so others couldn't read a shared folder.
            file.chmod(staging.stat().st_mode & 0o666)
            sync(file)
        Folder(str(destination.parent)).remove(destination.name)
        staging.rename(destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def log_folder(folder: Folder, cleanup: ExitStack) -> Path:
    """The local folder for logs. If the run is at a URL, it is uploaded when `cleanup` closes."""
    if folder.local_path is not None:
        return folder.local_path / LOGS
    local = cleanup.enter_context(scratch_folder())

    def upload() -> None:
        with suppress(IsotrainError):  # A failed upload must not hide the run's own error.
            (folder / LOGS / uuid.uuid4().hex[:8]).upload(local)

    cleanup.callback(upload)
    return local
