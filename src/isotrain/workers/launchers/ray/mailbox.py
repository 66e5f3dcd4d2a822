"""Queues between the driver and the workers of one Ray Data execution."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any, Self

import ray

from isotrain.workers.launchers.ray.connection import fetch, on_node


class Mailbox:
    """Named queues on the driver's node. It can be pickled."""

    def __init__(self) -> None:
        actor: Any = ray.remote(_Queues)
        self._queues = actor.options(**on_node()).remote()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # After a failure, Ray Data's actors would hold their GPUs until garbage collection.
        with contextlib.suppress(ray.exceptions.RayError):
            for actor in self.drain("actors"):
                ray.kill(actor)
        ray.kill(self._queues)

    def register_this_actor(self) -> None:
        """Have the calling actor killed when the mailbox closes."""
        self.put("actors", [ray.get_runtime_context().current_actor])

    def put(self, name: str, items: list[Any]) -> None:
        fetch(self._queues.put.remote(name, items))

    def get(self, name: str) -> Any:
        return ray.get(self._queues.get.remote(name))

    def drain(self, name: str) -> list[Any]:
        return list(fetch(self._queues.drain.remote(name)))


class _Queues:
    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def put(self, name: str, items: list[Any]) -> None:
        for item in items:
            self._queues[name].put_nowait(item)

    async def get(self, name: str) -> Any:
        return await self._queues[name].get()

    async def drain(self, name: str) -> list[Any]:
        return [self._queues[name].get_nowait() for _ in range(self._queues[name].qsize())]
