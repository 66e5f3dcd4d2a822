"""Sum gradients over workers in buckets, while the last backward pass is still running."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from isotrain.errors import RunError
from isotrain.workers import group

BUCKET_ELEMENTS = {"cpu": 2**22, "cuda": 2**23}
"""A bucket ends with the parameter that brings it to this size."""

# Autograd functions from these packages never start a backward pass inside their own.
_PLAIN_FUNCTIONS = ("isotrain.", "torch._functorch.")


class Buckets:
    """Every worker sends every bucket once a step, in one order, whatever passes it ran."""

    _sent_when_alone = False

    def __init__(self, parameters: Sequence[Tensor], gradients: Tensor) -> None:
        """`gradients` holds those of `parameters` end to end, in the order of sending."""
        limit = BUCKET_ELEMENTS["cpu" if gradients.is_cpu else "cuda"]
        # By id, because the parameters' hooks refer to this object, and a cycle would keep both.
        self._bucket_of: dict[int, int] = {}
        sizes: list[int] = []
        for parameter in parameters:
            if not sizes or sizes[-1] >= limit:
                sizes.append(0)
            sizes[-1] += parameter.numel()
            self._bucket_of[id(parameter)] = len(sizes) - 1
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
        sends = group.world_size() > 1 or self._sent_when_alone
        self._buckets = gradients.split(sizes) if sizes and sends else ()
        self._sent: list[dist.Work | None] = []
        self._awaited: list[set[int]] | None = None
        self._kept = 0

    def send_during(self, backward: Callable[[], object], loss: Tensor) -> None:
        """Run the step's last backward pass, and send each bucket as soon as it is complete."""
        if self._buckets and (leaves := _leaves(loss)) is not None:
            self._awaited = [set() for _ in self._buckets]
            for leaf in leaves & self._bucket_of.keys():
                self._awaited[self._bucket_of[leaf]].add(leaf)
        try:
            backward()
        finally:
            self._awaited = None
        self.send_rest()

    def send_rest(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send_next()

    def wait(self) -> None:
        """End the step. On a GPU it is the stream that waits, and not the host."""
        self.send_rest()
        for work in filter(None, self._sent):
            work.wait()
        self._sent, self._kept = [], 0

    @property
    def all_sent(self) -> bool:
        return 0 < len(self._buckets) == len(self._sent)

    def keep_sent(self) -> None:
        """Prepare for the passes to run again. A bucket that has left was already complete."""
        self._kept = len(self._sent)

    def is_kept(self, parameter: Tensor) -> bool:
        return self._bucket_of.get(id(parameter), self._kept) < self._kept

    def _send_next(self) -> None:
        self._sent.append(self._send(len(self._sent)))

    def _send(self, index: int) -> dist.Work | None:
        work: dist.Work = dist.all_reduce(self._buckets[index], async_op=True)
        return work

    def _on_gradient(self, parameter: Tensor) -> None:
        bucket = self._bucket_of[id(parameter)]
        if bucket < self._kept:
            parameter.grad = None
        elif bucket < len(self._sent):
            raise RunError(
                "A weight got a gradient after the workers had begun to sum it, because a hook "
                "runs a backward pass of its own. Move that work into the loss, or use "
                "--strategy zero1."
            )
        elif self._awaited is not None:
            self._awaited[bucket].discard(id(parameter))
            while not self.all_sent and not self._awaited[len(self._sent)]:
                self._send_next()


def _leaves(loss: Tensor) -> set[int] | None:
    """The ids of the tensors that will each get one gradient, or None if that can't be known.

    Reentrant checkpointing runs a second backward pass inside the first, over a hidden graph.
    """
    leaves = set()
    pending = [loss.grad_fn] if loss.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        # The name is private, but only it leads from a node to its autograd.Function.
        function = getattr(node, "_forward_cls", None)
        if function and not function.__module__.startswith(_PLAIN_FUNCTIONS):
            return None
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.add(id(leaf))
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                pending.append(source)
    return leaves
