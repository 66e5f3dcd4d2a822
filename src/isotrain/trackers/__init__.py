"""--report-to: copy a run's metrics to experiment trackers.

`tracking` turns the run's events into rows. A `relay` passes them to a `process` for each tracker,
which alone imports that tracker's library.
"""

from collections.abc import Sequence
from importlib.util import find_spec

from isotrain.errors import InputError


def require_trackers(names: Sequence[str] | None) -> None:
    for name in names or ():
        # Without the library, Python takes a folder of logs called wandb for a package.
        if (found := find_spec(name)) is None or found.origin is None:
            raise InputError(
                f'--report-to {name} needs the {name} extra. Run `pip install ".[{name}]"` in '
                "isotrain's folder."
            )
