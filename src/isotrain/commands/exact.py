"""The driver's part of --exact: the hash to show, and a warning when it may not repeat."""

import hashlib

from isotrain.runs.record import MODEL, LayoutUse
from isotrain.runs.storage import Folder

_LIBRARIES = ("isotrain", "torch", "transformers", "peft", "numpy")


def weight_hashes(run: Folder) -> dict[str, str]:
    """The SHA-256 of each file of exported weights, by name."""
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
    """A warning, if something that the last bits depend on is not the same throughout."""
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
