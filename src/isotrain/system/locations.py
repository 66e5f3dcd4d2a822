"""The cache folder. It holds only files that isotrain can rebuild."""

import os
from pathlib import Path


def cache_root() -> Path:
    """`$ISOTRAIN_CACHE`, or `isotrain` in the user's cache folder."""
    if chosen := os.environ.get("ISOTRAIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isotrain"
