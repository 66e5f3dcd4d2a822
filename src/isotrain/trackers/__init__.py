"""--report-to: copy a run's metrics to an experiment tracker.

A tracker is a class that is made with the run's folder, and has `track(event)` and `close()`. Only
the driver that holds the run's lock has one. After a resume, it gets some steps a second time.
"""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from isotrain.config.registry import TRACKERS
from isotrain.errors import InputError


def tracker_class(name: str) -> Any:
    if find_spec(name) is None:
        raise InputError(f"--report-to {name} needs it installed. Run: pip install {name}")
    return resolve_name(f"{__name__}.{TRACKERS[name]}")
