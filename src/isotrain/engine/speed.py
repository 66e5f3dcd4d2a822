"""Time each worker's own work. A step takes as long on all of them, so its time tells nothing."""

import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from isotrain.engine.feed import Feed
from isotrain.engine.plan import PlannedPass, pass_tokens
from isotrain.runs.speeds import WorkerSpeed
from isotrain.strategies.base import Strategy
from isotrain.workers import group

_WARM_UP_PASSES = 1


class _HostMark:
    """The part of a CUDA event's interface that times work."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostMark") -> float:
        return (later._at - self._at) * 1000


class PassTimer:
    """Times the reading and the forward half of each pass, less its waits for sharded weights.

    The backward half is left out, because strategies wait for other workers all through it.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._marks: list[_HostMark] | None = None
        self._unread: deque[tuple[list[_HostMark], int]] = deque()
        self._passes = self._tokens = self._pass_tokens = 0
        self._seconds = 0.0

    def begin(self, planned: PlannedPass) -> None:
        self._marks = None if planned.index is None else []
        lengths = self._feed.examples.lengths(planned.draw.rows)
        self._pass_tokens = pass_tokens(lengths, packed=self._feed.sharing.packed)
        self.mark()

    def mark(self, *_hook_arguments: object) -> None:
        """Start the clock if it is stopped, and stop it if it is running."""
        if self._marks is not None:
            on_gpu = self._feed.device.type == "cuda"
            mark: Any = torch.cuda.Event(enable_timing=True) if on_gpu else _HostMark()
            mark.record()
            self._marks.append(mark)

    def end(self, *_hook_arguments: object) -> None:
        self.mark()
        if self._marks is not None:
            self._unread.append((self._marks, self._pass_tokens))
        self._marks = None
        # A pass is read only once the device has run it, so that nothing waits.
        while self._unread and self._unread[0][0][-1].query():
            marks, tokens = self._unread.popleft()
            self._passes += 1
            if self._passes > _WARM_UP_PASSES:
                spans = zip(marks[::2], marks[1::2], strict=True)
                self._seconds += sum(start.elapsed_time(stop) for start, stop in spans) / 1000
                self._tokens += tokens

    def speed(self) -> WorkerSpeed:
        return WorkerSpeed(host=socket.gethostname(), tokens=self._tokens, seconds=self._seconds)


@contextmanager
def timing_passes(strategy: Strategy, feed: Feed) -> Iterator[PassTimer]:
    timer, objective = PassTimer(feed), strategy.objective
    with ExitStack() as undo:
        if group.world_size() > 1:
            feed.on_pass = timer.begin
            mark: Callable[..., None] = torch.compiler.disable(timer.mark)
            # A strategy gathers a module's weights in a hook, which these two then surround.
            for module in objective.modules() if strategy.shards_weights else ():
                if module._forward_pre_hooks:
                    undo.enter_context(module.register_forward_pre_hook(mark, prepend=True))
                    undo.enter_context(module.register_forward_pre_hook(mark))
            undo.enter_context(objective.register_forward_hook(timer.end))
        yield timer
