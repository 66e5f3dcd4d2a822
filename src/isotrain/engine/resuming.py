"""Find the latest valid checkpoint and load it, on all workers together."""

from collections.abc import Callable
from typing import Any

from torch import nn

from isotrain.engine.saving import persistent_buffers
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.runs.checkpoints import Checkpoint, Checkpoints, DamagedCheckpointError
from isotrain.runs.slices import SliceReader
from isotrain.runs.state import WEIGHT
from isotrain.strategies.base import Strategy
from isotrain.strategies.optimizer import full_shape, trainable_parameters
from isotrain.workers import group


def latest_valid(
    checkpoints: Checkpoints, emit: Listener, *, alone: bool = False
) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums, with a notice for each damaged one.

    Workers divide the files to check between them. With `alone`, this process checks them all.
    """
    gather: Callable[[Any], list[Any]] = (lambda value: [value]) if alone else group.gather
    share = (0, 1) if alone else (group.rank(), group.world_size())
    for step in reversed(gather(checkpoints.steps())[0]):
        checkpoint = damage = None
        try:
            checkpoint = checkpoints.open(step)
            checkpoint.verify(*share)
        except DamagedCheckpointError as error:
            damage = str(error)
        damage = next(filter(None, gather(damage)), None)
        if damage is None:
            return checkpoint
        checkpoints.damaged_steps.add(step)
        emit(Notice(f"{damage} Looking for an earlier checkpoint."))
    return None


def restore_latest(
    strategy: Strategy, checkpoints: Checkpoints, emit: Listener
) -> Checkpoint | None:
    """Load the newest undamaged checkpoint, if there is one. All workers call this together."""
    if checkpoint := latest_valid(checkpoints, emit):
        restore(strategy, checkpoint)
    return checkpoint


def restore(strategy: Strategy, checkpoint: Checkpoint) -> None:
    model = strategy.objective.model
    saved = open_state(checkpoint, model)
    strategy.restore(saved)
    restore_buffers(model, saved)


def open_state(checkpoint: Checkpoint, model: nn.Module) -> SliceReader:
    """Open the checkpoint's tensors, after checking that their names and shapes fit `model`."""
    saved = SliceReader(checkpoint)
    wanted = {name: full_shape(p) for name, p in trainable_parameters(model).items()}
    for name in sorted((wanted.keys() | saved.shapes.keys()) - persistent_buffers(model).keys()):
        if wanted.get(name) != saved.shapes.get(name):
            raise InputError(
                f"{checkpoint.folder} doesn't fit the model: {name} is "
                f"{saved.shapes.get(name, 'absent')} in the checkpoint and "
                f"{wanted.get(name, 'absent')} in the model. Install the versions of transformers "
                "and peft that are listed in the run's run.json."
            )
    return saved


def restore_buffers(model: nn.Module, saved: SliceReader) -> None:
    for name, buffer in persistent_buffers(model).items():
        if name in saved.shapes:
            buffer.copy_(saved.read(name, WEIGHT, 0, buffer.numel()).view(buffer.shape))
