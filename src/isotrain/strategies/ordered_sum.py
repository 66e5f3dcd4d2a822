"""Sum micro-batches' gradients in the order of the micro-batches, whichever workers ran them.

A step runs in rounds, and in each the workers take the next micro-batches in rank order. Each
worker keeps the running sum of one piece of the gradient. It receives that piece from everyone,
and adds them one by one. So every value is rounded as if one worker had run the whole step.
"""

from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.strategies.buckets import BUCKET_ELEMENTS, Buckets
from isotrain.workers import group


class OrderedSum:
    def __init__(self) -> None:
        self._under_way: deque[tuple[dist.Work, Tensor, Tensor]] = deque()

    def add(self, total: Tensor, gradient: Tensor, sizes: list[int]) -> None:
        """Start adding this round's flat `gradient`, of which worker n sums `sizes[n]` values.

        `total` is this worker's running sum. It starts at +0, so it can never become -0, and the
        zeros from a worker that has no micro-batch leave every bit of it as it is.
        """
        if len(sizes) == 1:
            total += gradient
            return
        pieces = gradient.new_empty(len(sizes), len(total))
        own = [len(total)] * len(sizes)
        work = dist.all_to_all_single(pieces.view(-1), gradient, own, sizes, async_op=True)
        self._under_way.append((work, total, pieces))
        room = 2 * BUCKET_ELEMENTS["cpu" if gradient.is_cpu else "cuda"] + pieces.numel()
        while sum(each.numel() for *_, each in self._under_way) > room:
            self._finish_oldest()

    def wait(self) -> None:
        """On a GPU it is the stream that waits, and not the host."""
        while self._under_way:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        work, total, pieces = self._under_way.popleft()
        work.wait()
        for piece in pieces:
            total += piece


class OrderedBuckets(Buckets):
    """Buckets that are sent in every round, and whose sums all workers get at the step's end."""

    _sent_when_alone = True

    def __init__(self, parameters: Sequence[Tensor], gradients: Tensor) -> None:
        super().__init__(parameters, gradients)
        workers, self._sum = group.world_size(), OrderedSum()
        self._sizes = [[len(p) for p in each.tensor_split(workers)] for each in self._buckets]
        self._totals = [gradients.new_zeros(sizes[group.rank()]) for sizes in self._sizes]

    def wait(self) -> None:
        """End the round."""
        super().wait()
        self._sum.wait()

    def collect(self) -> None:
        """End the step, with its sums in the buckets."""
        for bucket, total, sizes in zip(self._buckets, self._totals, self._sizes, strict=True):
            if len(sizes) == 1:
                bucket.copy_(total)
            else:
                copies = torch.cat([total] * len(sizes))
                dist.all_to_all_single(bucket, copies, sizes, [len(total)] * len(sizes))
            total.zero_()

    def _send(self, index: int) -> None:
        self._sum.add(self._totals[index], self._buckets[index], self._sizes[index])


def join_on(worker: int, piece: Tensor, sizes: list[int]) -> Tensor:
    """All workers' pieces end to end. Every worker but `worker` gets an empty tensor."""
    if len(sizes) == 1:
        return piece
    incoming = sizes if worker == group.rank() else [0] * len(sizes)
    outgoing = [len(piece) * (rank == worker) for rank in range(len(sizes))]
    whole = piece.new_empty(sum(incoming))
    dist.all_to_all_single(whole, piece, incoming, outgoing)
    return whole


def sum_totals(totals: Tensor, losses: Sequence[Tensor]) -> Tensor:
    """Sum `totals` over workers. The first becomes the ordered sum of each round's `losses`."""
    by_round = totals.new_zeros(len(losses), group.world_size())
    by_round[:, group.rank()] = torch.stack([loss.float().reshape(()) for loss in losses])
    summed = group.sum_in_place(torch.cat([totals, by_round.flatten()]))
    summed[0] = sum(summed[len(totals) :], totals.new_zeros(()))
    return summed[: len(totals)]
