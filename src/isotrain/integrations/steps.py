"""Plan training steps over a user's DataLoader, as the engine does. All adapters use this."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from isotrain.engine.order import RowOrder
from isotrain.engine.plan import Budget, PlannedPass, Sharing, plan_step
from isotrain.engine.running_stats import RunningStatistics
from isotrain.engine.seeds import NUMERICS_VERSION, seed_everything, seed_pass
from isotrain.errors import InputError
from isotrain.integrations.optimizers import Groups, changed_groups
from isotrain.integrations.row_sample import RowSample, same_rows
from isotrain.integrations.rows import RowReader
from isotrain.integrations.targets import Counter
from isotrain.runs.resume import changed_settings, check_resume
from isotrain.workers import group

NEW_RUN = "load only its weights and start a new run"


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass on this worker."""

    batch: Any
    micro_batch: int | None
    """None marks a filler: a dummy pass with a zeroed loss, which keeps the workers in step."""
    targets: float


@dataclass(frozen=True)
class PlannedStep:
    seed: int
    number: int
    """Counted from 1."""
    passes: list[Pass]
    """Every worker has the same number of passes."""
    targets: float
    """The step's number of targets, over all workers."""
    statistics: RunningStatistics

    def share(self, work: Pass) -> float:
        """The weight of this pass's mean loss in the step's mean loss."""
        return 0.0 if work.micro_batch is None else work.targets / self.targets

    def seed_for(self, work: Pass, *purpose: str) -> None:
        seed_pass(self.seed, self.number, work.micro_batch, *purpose)

    def begin(self, work: Pass) -> None:
        self.statistics.begin_pass(work.micro_batch)
        self.seed_for(work)

    def end_passes(self) -> None:
        self.statistics.end_step()
        # All workers are seeded alike, for random draws between steps such as a noisy optimiser's.
        seed_everything(self.seed, "update", self.number)


class _FullSteps(RowOrder):
    """Leaves out an epoch's short last step."""

    @property
    def steps_per_epoch(self) -> int:
        return self.rows // self.global_batch_size


class StepPlan:
    """The loader's batch size is the most rows in a micro-batch, whatever the worker count."""

    def __init__(
        self,
        loader: Any,
        global_batch_size: int,
        seed: int,
        data_seed: int | None = None,
        *,
        drop_last: bool = False,
    ) -> None:
        require_batch_size(global_batch_size)
        data_seed = seed if data_seed is None else data_seed
        self._seed = seed
        self._reader = RowReader(loader, data_seed, "train_data")
        rows, kind = self._reader.rows, _FullSteps if drop_last else RowOrder
        self.order = kind(rows, global_batch_size, data_seed, self._reader.shuffles)
        if not self.order.steps_per_epoch:
            raise InputError(
                f"The {rows} rows don't fill one step of {global_batch_size}, so dropping the "
                "last step leaves nothing to train on. Keep it, or lower the batch size."
            )
        self._sample = RowSample()
        self._first_with_targets: dict[int, int] = {}
        self.statistics = RunningStatistics()

    def sample_rows(self) -> None:
        """Add the rows' content to the recipe. Call it before training can change the dataset."""
        self._sample = self._reader.sample()

    def recipe(self, groups: Groups) -> dict[str, Any]:
        """What is saved with a checkpoint, and compared on resuming."""
        return self._settings | {"row_sample": self._sample.parts, "parameter_groups": groups}

    @property
    def _settings(self) -> dict[str, Any]:
        return {
            "rows": self.order.rows,
            "global_batch_size": self.order.global_batch_size,
            "shuffle": self._reader.shuffles,
            "drop_last": isinstance(self.order, _FullSteps),
            "seed": self._seed,
            "data_seed": self.order.seed,
            "micro_batch_size": self._reader.batch_size,
            "numerics_version": NUMERICS_VERSION,
        }

    @property
    def most_passes(self) -> int:
        return max(map(len, self._shares(1)))

    def require_same(self, saved: Mapping[str, Any], groups: Groups) -> None:
        """Refuse changed settings by the same rule as `isotrain.train`."""
        changes = changed_settings({"drop_last": False, **saved}, self._settings)
        # Either of these changes the sample too, and is the better explanation.
        explained = "rows" in changes or "data_seed" in changes
        if not (explained or same_rows(saved.get("row_sample", {}), self._sample.parts)):
            changes["train_data"] = (
                "the training rows are as many as before, but their content or order differs "
                "(is a shuffle or a split missing its seed?)"
            )
        changes |= changed_groups(saved.get("parameter_groups", []), groups)
        for notice in check_resume(changes, "The checkpoint", NEW_RUN):
            announce(notice)

    def announce_limits(self, models: Iterable[nn.Module], batch_size_name: str) -> None:
        """All workers must call this together."""
        for notice in self._sample.notices:
            announce(notice)
        samples = group.gather(self._sample.parts)
        if others := [n for n, parts in enumerate(samples) if not same_rows(samples[0], parts)]:
            announce(
                f"Workers 0 and {others[0]} have different training rows, so rows are repeated "
                "or skipped, and the model depends on the number of workers. Give every worker "
                "the whole dataset, and seed any shuffle or split."
            )
        if (busy := sum(map(bool, self._shares(1)))) < group.world_size():
            announce(
                f"Only {busy} of {group.world_size()} workers have work, as a step has no more "
                f"micro-batches. Lower {batch_size_name} or raise global_batch_size."
            )
        modules = (named for model in models for named in model.named_modules())
        coupled = (n for n, m in modules if isinstance(m, nn.SyncBatchNorm))
        if (name := next(coupled, None)) is not None:
            announce(
                f"{name} is a SyncBatchNorm layer, so the model depends on the number of workers. "
                "With plain BatchNorm it doesn't."
            )

    def rest_of_epoch(
        self, first: int, count: Counter, device: torch.device
    ) -> Iterator[PlannedStep]:
        """Yield the steps from `first` to the end of its epoch. All workers iterate together."""
        epoch, rank = self.order.epoch(first), group.rank()
        numbers = range(first, (epoch + 1) * self.order.steps_per_epoch + 1)
        batches = self._reader.read(
            epoch, (piece.draw.rows.tolist() for n in numbers for piece in self._shares(n)[rank])
        )
        for number in numbers:
            shares = self._shares(number)
            passes = [
                Pass(batch, piece.index, count(batch, len(piece.draw.rows)))
                for piece, batch in zip(
                    shares[rank], islice(batches, len(shares[rank])), strict=True
                )
            ]
            # The mean over no targets is NaN, which no weight can cancel.
            passes = [work for work in passes if work.targets]
            targets = total(sum(work.targets for work in passes), device)
            for _ in range(max(map(len, shares)) - len(passes)):
                passes.append(self._filler(epoch, count))
            yield PlannedStep(self._seed, number, passes, targets, self.statistics)

    def _shares(self, number: int) -> list[list[PlannedPass]]:
        draw, budget = self.order.draw(number), Budget(self._reader.batch_size)
        # Lengths aren't known until the rows are read, so each row costs 1.
        return plan_step(draw, np.ones_like(draw.rows), budget, group.world_size(), Sharing())

    def _filler(self, epoch: int, count: Counter) -> Pass:
        """The first batch that has a target. It is reread, as user code may change it in place."""
        for index in range(self._first_with_targets.get(epoch, 0), self._reader.batches_in_order):
            rows = self._reader.rows_in_order(index)
            batch = self._reader.read_now(epoch, rows)
            if targets := count(batch, len(rows)):
                self._first_with_targets = {epoch: index}
                return Pass(batch, None, targets)
        raise InputError(
            "No row of the training data has a target: every label is masked, or count_targets "
            "always gives 0. Check that a length limit doesn't cut all the labels off."
        )


def announce(notice: str) -> None:
    # Use print: `launch` shows rank 0's output, but sends warnings only to the log.
    if group.rank() == 0:
        print(notice, flush=True)


def require_batch_size(size: object) -> None:
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise InputError(
            f"global_batch_size can't be {size!r}. Give the number of rows in one optimiser step, "
            "over all workers."
        )


def require_world_size(seen: int, expected: int, remedy: str) -> None:
    if not seen == expected == group.world_size():
        raise InputError(
            f"This is one of {expected} workers, but the training library is set up for "
            f"{min(seen, group.world_size())}, so each would train a model of its own. {remedy}"
        )


def total(value: float, device: torch.device) -> float:
    """Sum over all workers, on `device` because a user's process group may have only NCCL."""
    if group.world_size() == 1:
        return value
    return float(group.sum_in_place(torch.tensor(value, dtype=torch.float64, device=device)))
