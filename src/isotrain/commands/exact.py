"""For --exact: hash the exported weights, and warn if another run may give other bytes."""

import hashlib

from isotrain.runs.record import MODEL, LayoutUse
from isotrain.runs.storage import Folder

_LIBRARIES = ("isotrain", "torch", "transformers", "peft", "numpy")


def weight_hashes(run: Folder) -> dict[str, str]:
    """Return the SHA-256 of each exported weights file, by file name."""
    hashes = {}
    for name in sorted((run / MODEL).names()):
        if name.endswith(".safetensors"):
            filesystem, path = (run / MODEL).connect(name)
            with filesystem.open(path, "rb") as file:
                digest = hashlib.sha256()
                while block := file.read(2**24):
                    digest.update(block)
            hashes[name] = digest.hexdigest()
    return hashes


def exactness_warning(earlier: list[LayoutUse], now: LayoutUse) -> str | None:
    """Return a warning if the hardware, thread count or a library differs within the run."""
    causes = [f"the workers' hardware differs: {now.hardware}"] if ";" in now.hardware else []
    for before in earlier:
        pairs: dict[str, tuple[object, object]] = {
            "--threads-per-worker": (before.threads_per_worker, now.threads_per_worker),
            "the hardware": (before.hardware, now.hardware),
        }
        pairs |= {name: (before.versions.get(name), now.versions.get(name)) for name in _LIBRARIES}
        causes += [
            f"{name} was {old}, now {new}" for name, (old, new) in pairs.items() if old != new
        ]
    if not causes:
        return None
    return (
        f"--exact can't promise the same bytes as another run's: {'; '.join(causes)}. The model "
        "will still be the same within rounding."
    )
