"""What a worker says about itself every second, from a thread of its own."""

import itertools
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from isotrain.system import progress

Frame = tuple[str, int, str]
"""A file, a line in it, and a function."""

_FRAMES_SENT = 30
_COMPILERS = (
    f"torch{os.sep}_dynamo{os.sep}convert_frame",
    f"torch{os.sep}_inductor{os.sep}compile",
)
_LAUNCHERS = f"{Path(__file__).parent}{os.sep}"
_numbers = itertools.count()


@dataclass(frozen=True)
class Heartbeat:
    number: int
    host: str
    pid: int
    phase: progress.Phase | None
    compiling: bool
    importing: bool
    work_done: int
    collectives: int
    """How many collectives it has begun. Workers that wait for another have begun more."""
    slowest_step: float | None
    stacks: dict[str, list[Frame]]
    """By thread name, with the innermost frame last."""


def heartbeat_seconds(stall_timeout: float | None) -> float:
    return min(1.0, stall_timeout / 5) if stall_timeout else 1.0


def take_heartbeat(working: threading.Thread) -> Heartbeat:
    """Describe this process, whose job runs on the thread `working`."""
    every = {
        ident: [(f.f_code.co_filename, n, f.f_code.co_name) for f, n in traceback.walk_stack(frame)]
        for ident, frame in sys._current_frames().items()
    }
    threads = [working, *(t for t in threading.enumerate() if t.name == "checkpoint")]
    stacks = {t.name: every.pop(t.ident) for t in threads if t.ident and t.ident in every}
    # On a GPU, a backward pass runs, and so is compiled, on a thread of autograd's own.
    for stack in every.values():
        if any(_is_compiler(file) for file, _, _ in stack):
            stacks["compiler"] = stack
    # Not the frames around the launcher's: the user's program may itself be running in an import.
    inner = (
        itertools.takewhile(lambda f: not f[0].startswith(_LAUNCHERS), s) for s in stacks.values()
    )
    files = {file for stack in inner for file, _, _ in stack}
    now = progress.current
    return Heartbeat(
        number=next(_numbers),
        host=socket.gethostname(),
        pid=os.getpid(),
        phase=now.phase,
        compiling=any(map(_is_compiler, files)),
        importing=any("importlib._bootstrap" in file for file in files),
        work_done=now.count,
        collectives=collectives_begun(),
        slowest_step=max(now.step_seconds.copy(), default=None),
        stacks={name: stack[:_FRAMES_SENT][::-1] for name, stack in stacks.items()},
    )


def _is_compiler(file: str) -> bool:
    return any(compiler in file for compiler in _COMPILERS)


def collectives_begun() -> int:
    """Counted over the groups that hold every worker. Only private names of torch's tell this."""
    # The worker may not have imported torch yet, or may be doing so now.
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    groups = list(world.pg_map) if world else []
    size = max((group.size() for group in groups), default=0)
    whole = [group for group in groups if group.size() == size]
    try:
        backends = {group._get_backend(each) for group in whole for each in group._device_types}
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    except RuntimeError:  # A user's own backend may not count them.
        return 0


@contextmanager
def repeating(action: Callable[[], None], seconds: float, name: str) -> Iterator[None]:
    """Call `action` now, and then every `seconds`, on another thread until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        action()
        while not ended.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(seconds)  # It may be stuck on a broken link.
