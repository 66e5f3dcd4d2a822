"""fsdp gathers a known family's matrices in bf16, and still trains what autocast alone does."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.strategies import harness
from tests.strategies.cases import Case
from tests.strategies.harness import (
    ON_CPU,
    assert_matches,
    grid,
    on_workers,
    open_strategy,
    take_step,
)


@pytest.mark.parametrize(
    ("model", "workers", "checkpointing"),
    grid(
        [("llama", 2, False), ("gpt2", 2, True), ("bert", 1, False)],
        ["llama", "gpt2", "bert", "gemma3_text", "modernbert", "lora"],
        (1, 2, 3),
        (False, True),
    ),
)
def test_training_equals_plain_pytorch_under_autocast(pool, model, workers, checkpointing):
    # One step, since a weight that differs in its last bit may round to another bf16 number.
    settings = {"bf16": True, "known_family": True, "micro_batches": (5,)}
    case = Case(model, checkpointing=checkpointing, **settings)
    assert_matches(on_workers(pool, workers, partial(harness.train, "fsdp", case)), case)


@pytest.mark.parametrize("known", [True, False])
def test_only_a_known_familys_matrices_are_rounded_and_none_outlives_its_block(pool, known):
    def watch():
        case, types, saved = Case("llama", bf16=True, known_family=known), {}, []

        def note_types(block, _inputs):
            types.update({name: p.dtype for name, p in block.named_parameters()})

        def note_saved(tensor):
            if tensor.shape == (16, 24):  # A matrix of the MLP, as its product saves it.
                saved.append(tensor.untyped_storage())
            return tensor

        with open_strategy("fsdp", case) as strategy:
            strategy.objective.model.model.layers[0].register_forward_pre_hook(note_types)
            with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor):
                loss = strategy.forward(case.batch(0, 0), ON_CPU)[0]
            held = [storage.nbytes() for storage in saved]
            strategy.backward(loss, last=True)
        return types, held

    types, held = on_workers(pool, 2, watch)
    rounded = {name for name, dtype in types.items() if dtype == torch.bfloat16}
    assert len(types) == 9
    assert rounded == {name for name in types if known and name.endswith("proj.weight")}
    assert held == [0 if known else 2 * 16 * 24] * 4


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero2", marks=pytest.mark.slow)])
def test_a_known_familys_paths_are_not_compared_after_the_first_pass(pool, strategy):
    def comparisons(known):
        case = Case("llama", known_family=known)
        with open_strategy(strategy, case) as opened:
            take_step(opened, case, 0)
            with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sending:
                take_step(opened, case, 1)
        return sum(call.kwargs.get("op") == dist.ReduceOp.MAX for call in sending.call_args_list)

    assert on_workers(pool, 2, lambda: [comparisons(True), comparisons(False)]) == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "classification"])
def test_the_fast_paths_train_the_same_model_as_under_ddp(train, task):
    """Both have the same passes, so bf16 rounds the same products."""
    run = partial(train, task, dropout=0.3, precision="bf16", workers=2)
    ddp, fsdp = (
        run(strategy=name, max_steps=1, micro_batch_tokens=4096) for name in ("ddp", "fsdp")
    )
    torch.testing.assert_close(fsdp.weights, ddp.weights, rtol=0, atol=1e-7)
