"""The actor on the driver's node that runs Ray Train and carries messages to and from workers.

`fit()` blocks, can't be cancelled and takes over Ctrl-C, so it doesn't run in the driver. This
actor owns all that Ray Train starts: killing it, or the driver, ends the workers.
"""

import json
import os
import threading
import traceback
from typing import Any

import ray

from isotrain.workers.ray.spec import AttemptSpec


class Coordinator:
    def __init__(self, spec: AttemptSpec, job: bytes) -> None:
        self._spec, self._job = spec, job
        self._messages: list[tuple[int, str, Any]] = []
        self._heard: set[int] = set()
        self._stop = self._shutting_down = False
        self._pointers = 0
        self._ending: tuple[str, Any] | None = None
        os.environ.update(spec.environment)
        myself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._train, args=(myself,), daemon=True).start()

    def exchange(self, stop: bool) -> list[tuple[int, str, Any]]:
        """Called by the driver: record `stop`, and return the messages since the last call."""
        self._stop = stop
        messages, self._messages = self._messages, []
        messages += [(rank, "alive", None) for rank in self._heard]
        self._heard = set()
        return [*messages, (0, *self._ending)] if self._ending else messages

    def check_in(self, rank: int, node: str) -> tuple[bytes, bool]:
        self.post(rank, "node", node)
        return self._job, self._stop

    def post(self, rank: int, kind: str, content: Any) -> None:
        self._messages.append((rank, kind, content))

    def heartbeat(self, rank: int) -> tuple[bool, bool]:
        self._heard.add(rank)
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
            traceback.print_exc()
            self._ending = "broken", str(error) or repr(error)
