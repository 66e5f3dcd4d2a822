"""Drives a strategy through a case as the engine does, and compares outcomes."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from unittest.mock import patch

import pytest
import torch

from isotrain.config.recipe import Optimization
from isotrain.config.registry import STRATEGIES
from isotrain.strategies import buckets, strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.deepspeed_adapter import BUCKET_ELEMENTS
from isotrain.strategies.objective import LossOutput, Objective, PassInfo
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workers import group
from tests.strategies import cases
from tests.strategies.cases import Outcome

ON_CPU = PassInfo(torch.device("cpu"))
reference = cache(cases.reference)
SHARDED = [name for name in STRATEGIES if name != "ddp"]


def on_workers(pool, workers, function):
    """One worker runs in this process with no process group, as it does for users."""
    return function() if workers == 1 else pool.run(workers, lambda _worker: function())


def grid(default, *axes):
    """Every combination of `axes`, marked `full` unless it is among `default`."""
    combinations = [()]
    for axis in axes:
        combinations = [(*start, value) for start in combinations for value in axis]
    assert set(default) <= set(combinations)
    return [pytest.param(*c, marks=() if c in default else pytest.mark.full) for c in combinations]


def summed_loss(model, batch, info):
    return LossOutput(cases.summed_loss(model, batch)[0])


def open_strategy(name, case):
    def build():
        autocast = torch.bfloat16 if case.bf16 else None
        return Objective(case.build(), summed_loss, autocast, packed=case.known_family)

    rule = UpdateRule(
        Optimization(
            optimizer=case.optimizer,
            weight_decay=case.weight_decay,
            max_grad_norm=case.max_grad_norm,
        )
    )
    setup = Setup(build, rule, torch.device("cpu"), case.frozen_dtype)
    return open_with_buckets(name, setup, case.bucket_elements, exact=case.exact)


def open_with_buckets(name, setup, elements, *, exact=False):
    """Tiny models need tiny buckets to take the paths that large ones do."""
    with (
        patch.dict(BUCKET_ELEMENTS, cpu=elements),
        patch.dict(buckets.BUCKET_ELEMENTS, cpu=elements),
    ):
        return closing(strategy_class(name, exact=exact)(setup))


def train(name, case, *, stop=None, after=None):
    """Run up to step `stop`, going on from the outcome `after` if there is one."""
    outcome = Outcome([], [], [], {}, {})
    with open_strategy(name, case) as strategy:
        if after:
            evaluate(strategy, case)  # It must leave no stale copy of the weights.
            strategy.restore(Saved(after.tensors, after.optimizer_steps))
            outcome = replace(after)
        for step in range(len(outcome.losses), stop or len(case.micro_batches)):
            outcome.evaluations = [*outcome.evaluations, evaluate(strategy, case)]
            loss, norm = take_step(strategy, case, step)
            outcome.losses, outcome.norms = [*outcome.losses, loss], [*outcome.norms, norm]
        outcome.tensors, outcome.optimizer_steps = join(strategy.state())
    return outcome


def evaluate(strategy, case):
    strategy.objective.eval()
    with torch.no_grad():
        losses = [strategy.forward(case.batch(0, 0), ON_CPU)[0].item() for _ in range(2)]
    strategy.objective.train()
    assert losses[0] == losses[1]
    return losses[0]


def take_step(strategy, case, step, scale=1.0):
    batches = case.batches(step)
    weight = scale / sum(map(cases.count, batches))
    rounds = [(index, batch, weight) for index, batch in enumerate(batches)]
    rounds = rounds[group.rank() :: group.world_size()]
    while strategy.lockstep and len(rounds) * group.world_size() < len(batches):
        rounds.append((99, case.batch(0, 0), 0.0))
    total = torch.zeros(1)
    for position, (index, batch, weight) in enumerate(rounds, 1):
        torch.manual_seed(cases.seed(step, index))
        loss = strategy.forward(batch, ON_CPU)[0] * weight
        strategy.backward(loss, last=position == len(rounds))
        total += loss.detach()
    strategy.finish_passes()
    assert group.gather(step) == [step] * group.world_size()  # As the engine gathers its counts.
    norm, total = strategy.update(case.rate(step), total)
    return total.item(), norm.item()


def join(share):
    """Whole tensors from all workers' slices, which must hold each element exactly once."""
    own = [replace(piece, values=piece.values.clone()) for piece in share.slices]
    tensors, steps, sizes = {}, {}, {}
    for slices, optimizer_steps in group.gather((own, share.optimizer_steps)):
        for name, count in optimizer_steps.items():
            assert steps.setdefault(name, count) == count
        for piece in slices:
            key = piece.name, piece.part
            before = tensors.get(key, torch.empty(0))
            assert (piece.start, piece.values.dtype) == (len(before), torch.float32)
            tensors[key] = torch.cat([before, piece.values])
            sizes[key] = torch.Size(piece.shape).numel()
    assert {key: len(tensor) for key, tensor in tensors.items()} == sizes
    return tensors, steps


@dataclass
class Saved:
    tensors: dict
    optimizer_steps: dict

    def parts(self, name):
        return [part for owner, part in self.tensors if owner == name]

    def read(self, name, part, start, stop):
        assert 0 <= start <= stop <= len(self.tensors[name, part])
        return self.tensors[name, part][start:stop]


def differences(actual, expected):
    """The largest of each kind. Those of norms and moments are relative."""
    assert actual.tensors.keys() == expected.tensors.keys()
    assert actual.optimizer_steps == expected.optimizer_steps

    def largest(field):
        got, wanted = (torch.tensor(getattr(side, field)) for side in (actual, expected))
        assert got.shape == wanted.shape
        return ((got - wanted) / (wanted if field == "norms" else 1)).abs().max().item()

    found = {field: largest(field) for field in ("losses", "evaluations", "norms")}
    for part in {part for _, part in expected.tensors}:
        keys = [key for key in expected.tensors if key[1] == part]
        got, wanted = (torch.cat([side.tensors[k] for k in keys]) for side in (actual, expected))
        scale = 1 if part == "weight" else wanted.abs().max()
        found[part] = ((got - wanted) / scale).abs().max().item()
    return found


BOUNDS = {
    "losses": 1e-4,
    "evaluations": 1e-4,
    "norms": 1e-3,
    "weight": 1e-5,
    "exp_avg": 1e-4,
    "exp_avg_sq": 1e-4,
}


def assert_matches(actual, case):
    found = differences(actual, reference(case))
    print(found)
    assert {kind: size for kind, size in found.items() if not size <= BOUNDS[kind]} == {}
