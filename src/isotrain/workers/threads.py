"""The number of threads that the user's environment asks for, as opposed to a launcher's."""

import os
from collections.abc import Mapping
from contextlib import suppress

_OPENMP = "OMP_NUM_THREADS"


def requested_threads(variables: Mapping[str, str] | None = None) -> int | None:
    """The lower of the two variables that torch reads, in `variables` or else in this process."""
    given = dict(os.environ if variables is None else variables)
    if variables is None and given.get(_OPENMP) == "1" and _set_by_launcher():
        del given[_OPENMP]
    # "4,2" has a count for each level of nesting. OpenMP ignores what is not a positive number.
    texts = [given.get(name, "").partition(",")[0].strip() for name in (_OPENMP, "MKL_NUM_THREADS")]
    return min((int(text) for text in texts if text.isdecimal() and int(text)), default=None)


def _set_by_launcher() -> bool:
    """torchrun and Ray set OMP_NUM_THREADS to 1 if the user hasn't, and leave no mark of that.

    The system keeps the variables that each process started with, so the nearest process that
    started without this one is the one that set it.
    """
    import psutil

    child: dict[str, str] = {}
    with suppress(psutil.Error, OSError):  # Another user's process is not our launcher.
        for process in (psutil.Process(), *psutil.Process().parents()):
            own = process.environ()
            if _OPENMP not in own:
                is_torchrun = "TORCHELASTIC_RUN_ID" in child.keys() - own.keys()
                several = child.get("LOCAL_WORLD_SIZE") != "1"  # It sets nothing for one worker.
                return "RAY_RAYLET_PID" in own or (is_torchrun and several)
            child = own
    return False
