"""Each worker reads its share of a checkpoint once, and a damaged one changes nothing."""

import errno
import uuid
from contextlib import closing, contextmanager
from functools import partial
from unittest import mock

import pytest
import s3fs
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import nn

from isotrain.config.recipe import Optimization
from isotrain.engine import resuming
from isotrain.engine.saving import Saver
from isotrain.errors import RunError
from isotrain.runs import slice_files
from isotrain.runs.checkpoints import Checkpoints, EvaluationState
from isotrain.runs.storage import Folder
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.objective import LossOutput, Objective
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workers import group
from tests.strategies.harness import ON_CPU, join, on_workers
from tests.support import s3

CHUNK_BYTES = 256


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(101, 203), nn.Linear(203, 101), nn.Linear(101, 1))
        self.late = nn.Parameter(torch.ones(101))  # It has no optimiser state until step 2.
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, step):
        self.steps += 1
        return self.layers(torch.ones(101) * (self.late if step > 1 else 1)).sum()


def open_strategy(name):
    def build():
        torch.manual_seed(0)
        return Objective(Model(), lambda model, step, _: LossOutput(model(step)), None, False)

    setup = Setup(
        build,
        UpdateRule(Optimization(optimizer="adamw", weight_decay=0.0, max_grad_norm=0)),
        torch.device("cpu"),
    )
    return closing(strategy_class(name)(setup))


def state_of(strategy):
    tensors, steps = join(strategy.state())
    counts = group.gather(int(strategy.objective.model.steps))
    return {key: tensor.numpy().tobytes() for key, tensor in tensors.items()}, steps, set(counts)


@contextmanager
def own_connection():
    """A pooled worker outlives the server that its client was made for."""
    s3fs.S3FileSystem.clear_instance_cache()
    yield
    s3fs.S3FileSystem.clear_instance_cache()


@own_connection()
def save(name, checkpoints, steps):
    """Returns the state at each step, starting with 0."""
    with (
        mock.patch.object(slice_files, "CHUNK_BYTES", CHUNK_BYTES),
        open_strategy(name) as strategy,
        Saver(strategy, checkpoints, None, keep=9) as saver,
    ):
        states = [state_of(strategy)]
        for step in range(1, steps + 1):
            strategy.backward(strategy.forward(step, ON_CPU).loss_sum, last=True)
            strategy.finish_passes()
            strategy.update(0.1, torch.zeros(1))
            saver.save(step, EvaluationState())
            saver.wait()
            states.append(state_of(strategy))
    return states


@own_connection()
def resume(name, checkpoints, before_read=lambda path: None):
    """Returns the state, the notices, and each worker's reads from a disk as (path, size)."""
    reads, notices = [], []

    def cat_file(self, path, real=LocalFileSystem.cat_file, **limits):
        before_read(path)
        content = real(self, path, **limits)
        reads.append((path, len(content)))
        return content

    with open_strategy(name) as strategy, mock.patch.object(LocalFileSystem, "cat_file", cat_file):
        resuming.restore_latest(strategy, checkpoints, notices.append)
        if strategy.replicates_state:  # `state` shows only a part of each worker's copy.
            optimizer = strategy._optimizer
            whole = [t for p, state in optimizer.state.items() for t in (p, *state.values())]
            copies = group.gather(sorted(t.detach().numpy().tobytes() for t in whole))
            assert copies.count(copies[0]) == len(copies)
        return state_of(strategy), [notice.text for notice in notices], group.gather(reads)


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(Folder.at(tmp_path), "recipe")


def stored_bytes(checkpoint):
    return sum(entry["bytes"] for entry in checkpoint.files.values())


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_on_the_same_layout_each_byte_is_read_once(pool, checkpoints, workers, strategy):
    states = on_workers(pool, workers, partial(save, strategy, checkpoints, 2))
    state, notices, reads = on_workers(pool, workers, partial(resume, strategy, checkpoints))
    assert (state, notices) == (states[2], [])
    checkpoint = checkpoints.open(2)
    assert len(checkpoint.files) == workers
    total = stored_bytes(checkpoint) + checkpoint.folder.size("manifest.json")
    assert sum(size for own in reads for _, size in own) == total
    # The first worker also reads the manifest and the buffers.
    assert [len(own) for own in reads] == [4] + [2] * (workers - 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "fsdp"), (3, "ddp")),
        ((3, "ddp"), (2, "zero2")),
        pytest.param((2, "zero1"), (3, "zero3"), marks=pytest.mark.full),
        pytest.param((1, "ddp"), (3, "fsdp"), marks=pytest.mark.full),
    ],
)
def test_on_another_layout_each_worker_reads_little_more_than_its_share(
    pool, checkpoints, before, after
):
    states = on_workers(pool, before[0], partial(save, before[1], checkpoints, 2))
    state, _, reads = on_workers(pool, after[0], partial(resume, after[1], checkpoints))
    assert state == states[2]
    total, each = stored_bytes(checkpoints.open(2)), [sum(n for _, n in own) for own in reads]
    assert sum(each) < 1.05 * total
    assert max(each) < 1.2 * total / after[0]


@pytest.mark.slow
def test_on_s3_a_resume_takes_a_few_requests_for_each_worker(pool):
    with s3.bucket() as bucket:
        checkpoints = Checkpoints(Folder.at(f"{bucket}/{uuid.uuid4().hex}"), "recipe")
        states = on_workers(pool, 2, partial(save, "ddp", checkpoints, 2))
        with s3.intercepted() as seen:
            assert on_workers(pool, 2, partial(resume, "ddp", checkpoints))[0] == states[2]
        total = stored_bytes(checkpoints.open(2))
    tensors = [(r.method, answer) for r, answer in seen if r.path.endswith(".safetensors")]
    assert sum(len(answer.data) for method, answer in tensors if method == "GET") == total
    # For each file its size, its header and its data, and then the buffers.
    assert len(tensors) == 2 * 3 + 1
    assert len(seen) <= len(tensors) + 3


def flip_the_last_bit(checkpoint, file):
    path = checkpoint.folder.local_path / sorted(checkpoint.files)[file]
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_nothing_of_a_damaged_checkpoint_stays_in_the_model_or_the_optimiser(
    pool, checkpoints, workers, strategy
):
    states = on_workers(pool, workers, partial(save, strategy, checkpoints, 2))
    for step in (2, 1):
        flip_the_last_bit(checkpoints.open(step), file=step % workers)
        state, notices, _ = on_workers(pool, workers, partial(resume, strategy, checkpoints))
        assert state == states[step - 1]
        assert f"step-{step} is damaged" in notices[-1]


def test_a_storage_error_on_one_worker_stops_all_even_if_another_finds_damage(pool, checkpoints):
    on_workers(pool, 2, partial(save, "ddp", checkpoints, 2))
    flip_the_last_bit(checkpoints.open(2), 0)
    flip_the_last_bit(checkpoints.open(2), 1)

    def job():
        reads = []

        def refuse(path):
            reads.append(path)
            if group.rank() == 1 and len(reads) > 1:
                raise PermissionError(errno.EACCES, "Permission denied")

        with pytest.raises(RunError, match=r"Can't read .*step-2.*Permission denied"):
            resume("ddp", checkpoints, refuse)
        return group.gather(checkpoints.damaged_steps)

    assert on_workers(pool, 2, job) == [set(), set()]


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_passed_over(checkpoints):
    states, reads = save("ddp", checkpoints, 2), []

    def prune(path):
        reads.append(path)
        if len(reads) == 3:
            checkpoints.folder.remove("step-2")

    state, notices, _ = resume("ddp", checkpoints, prune)
    assert state == states[1]
    assert "is missing" in notices[0]


def test_the_first_save_frees_the_space_of_killed_ones(checkpoints):
    checkpoints.folder_of(7).write(".partial-1", b"half a file")
    save("ddp", checkpoints, 1)
    assert checkpoints.steps() == [1]


def test_an_empty_parameter_is_restored_with_its_state(checkpoints):
    def with_empty(self, real=Model.__init__):
        real(self)
        self.empty = nn.Parameter(torch.zeros(0, 3))

    def forward(self, step, real=Model.forward):
        return real(self, step) + self.empty.sum()

    with mock.patch.multiple(Model, __init__=with_empty, forward=forward):
        states = save("ddp", checkpoints, 1)
        assert resume("ddp", checkpoints)[0] == states[1]
    assert ("empty", "exp_avg") in states[1][0]
