"""What is cut into blocks, and that whole weights really are let go."""

import weakref

import pytest
import torch
from torch import nn

from isotrain.config.recipe import Optimization
from isotrain.errors import InputError
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.blocks import copy_views, find_blocks
from isotrain.strategies.objective import LossOutput, Objective
from isotrain.strategies.optimizer import UpdateRule
from tests.strategies import cases
from tests.strategies.harness import ON_CPU, on_workers, open_with_buckets

RULE = UpdateRule(Optimization(weight_decay=0, max_grad_norm=0))
BATCH = {"inputs": torch.ones(2, 8)}


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(6))

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


def objective_of(model):
    return Objective(model, lambda model, batch, _: LossOutput(model(batch["inputs"]).sum()), None)


def most_whole_layers(strategy, exact):
    """How many layers' whole weights were in memory at once, while loading and while running."""
    storages, counts = weakref.WeakSet(), []

    def note(weight):
        storages.add(weight.untyped_storage())
        counts.append(sum(storage.nbytes() > 0 for storage in storages))

    class WatchedSetup(Setup):
        def materialize(self, parameter):
            super().materialize(parameter)
            note(parameter)

    setup = WatchedSetup(lambda: objective_of(Stack()), RULE, torch.device("cpu"))
    with open_with_buckets(strategy, setup, elements=16, exact=exact) as opened:
        loading = max(counts)
        storages.clear()
        counts.clear()
        for layer in opened.objective.model.layers:
            layer.register_forward_pre_hook(lambda layer, _inputs: note(layer.weight))
        for last in (False, False, True):  # DeepSpeed prefetches once it has seen a pass.
            opened.backward(opened.forward(BATCH, ON_CPU)[0], last=last)
        opened.update(0.1, torch.zeros(1))
        saved = sum(len(piece.values) for piece in opened.state().slices)
    return loading, max(counts), saved


# Each of gloo's two threads can keep a finished collective's tensor for a moment.
@pytest.mark.parametrize(
    ("strategy", "exact", "allowed"),
    [("ddp", False, {6}), ("fsdp", False, {1}), ("fsdp", True, {1}), ("zero3", False, {1, 2, 3})],
)
def test_layers_are_let_go_after_use_and_each_worker_saves_its_part(pool, strategy, exact, allowed):
    loading, running, saved = on_workers(pool, 2, lambda: most_whole_layers(strategy, exact))
    assert {loading, running} <= allowed
    assert saved == 3 * 6 * 8 * 8 // 2  # Half of the weights and of AdamW's two moments.


def test_blocks_are_the_layers_that_transformers_marks_even_inside_peft():
    assert list(find_blocks(cases.lora())) == [f"base_model.model.model.layers.{i}" for i in (0, 1)]
    marked = Stack()
    marked.head = nn.LayerNorm(8)
    marked._no_split_modules = ["LayerNorm"]
    assert list(find_blocks(marked)) == ["head"]
    assert "LlamaDecoderLayer" in cases.lora().get_base_model()._no_split_modules


def test_a_list_item_that_shares_a_weight_or_has_none_is_not_a_block():
    model = Stack()
    model.layers[1].weight = model.layers[0].weight
    model.layers[2] = nn.ReLU()
    model.layers[3] = nn.ModuleList([nn.Linear(8, 8)])
    assert list(find_blocks(model)) == ["layers.3.0", "layers.4", "layers.5"]


def test_fsdp_names_a_scalar_that_it_cannot_train():
    model = Stack()
    model.temperature = nn.Parameter(torch.tensor(1.0))
    setup = Setup(lambda: objective_of(model), RULE, torch.device("cpu"))
    with pytest.raises(InputError, match="--freeze temperature"):
        strategy_class("fsdp")(setup)


def test_a_loss_that_is_a_view_is_copied_before_fsdp_hooks_it():
    view = (torch.ones(1, requires_grad=True) * 2).reshape(())
    output = copy_views(nn.Identity(), (), LossOutput(view, 3.0))
    assert view._base is not None
    assert (output.loss_sum._base, output.loss_sum.item(), output.target_count) == (None, 2.0, 3.0)
