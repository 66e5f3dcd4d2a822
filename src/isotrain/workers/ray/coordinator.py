"""The actor on the driver's node that runs Ray Train and carries messages to and from workers.

`fit()` blocks, can't be cancelled and takes over Ctrl-C, so it doesn't run in the driver. This
actor owns all that Ray Train starts: killing it, or the driver, ends the workers.
"""

import json
import os
import threading
from collections import Counter
from typing import Any

import ray

from isotrain.credentials import print_traceback
from isotrain.workers.heartbeat import Heartbeat, heartbeat_seconds
from isotrain.workers.ray.spec import AttemptSpec

# The driver waits in `exchange` on one thread, and the other serves the workers.
ACTOR_OPTIONS = {"max_concurrency": 2, "enable_task_events": False}


class Coordinator:
    def __init__(self, spec: AttemptSpec, job: bytes) -> None:
        self._spec, self._job = spec, job
        self._messages: list[tuple[int, str, Any]] = []
        self._changed = threading.Condition()
        self._early: dict[tuple[int, int], tuple[str, Any]] = {}
        self._delivered: Counter[int] = Counter()
        self._heard: dict[int, Heartbeat] = {}
        self._stop = self._shutting_down = False
        self._pointers = 0
        self._ending: tuple[str, Any] | None = None
        os.environ.update(spec.environment)
        myself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._train, args=(myself,), daemon=True).start()

    def exchange(self) -> list[tuple[int, str, Any]]:
        """Called by the driver: wait a little for messages, and return those since the last call.

        Polling would take time from the workers on the driver's node, and delay their events.
        """
        with self._changed:
            longest = heartbeat_seconds(self._spec.stall_timeout)
            self._changed.wait_for(lambda: self._messages or self._ending, longest)
            messages, self._messages = self._messages, []
            messages += [(rank, "alive", beat) for rank, beat in self._heard.items()]
            self._heard = {}
            return [*messages, (0, *self._ending)] if self._ending else messages

    def request_stop(self) -> None:
        self._stop = True

    def check_in(self, rank: int, node: str) -> tuple[bytes, bool]:
        self.post(rank, 0, "node", node)
        return self._job, self._stop

    def post(self, rank: int, number: int, kind: str, content: Any) -> None:
        """Each worker numbers its messages, because Ray may run these calls in any order."""
        with self._changed:
            self._early[rank, number] = kind, content
            while message := self._early.pop((rank, self._delivered[rank]), None):
                self._messages.append((rank, *message))
                self._delivered[rank] += 1
            self._changed.notify()

    def heartbeat(self, rank: int, beat: Heartbeat) -> tuple[bool, bool]:
        with self._changed:
            self._heard[rank] = beat
        return self._stop, self._shutting_down

    def shut_down(self) -> bool:
        """Tell the workers to exit, and return whether Ray Train has ended."""
        self._shutting_down = True
        return self._ending is not None

    def write_pointer(self, checkpoint: str) -> str:
        """Make a folder that only names `checkpoint`, so that Ray Train never owns the real one."""
        self._pointers += 1
        folder = self._spec.storage / f"pointer-{self._pointers}"
        folder.mkdir()
        (folder / "pointer.json").write_text(json.dumps({"uri": checkpoint}))
        return str(folder)

    def _train(self, myself: Any) -> None:
        try:
            from isotrain.workers.ray.train import fit

            self._ending = "finished", fit(self._spec, myself)
        except BaseException as error:
            print_traceback()
            self._ending = "broken", str(error) or repr(error)
        with self._changed:
            self._changed.notify()
