"""A user's own loss over the rows of a whole step."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import isotrain
from tests.support.runs import assert_same_run, largest_difference, rewind

PAIRS = torch.randn(11, 2, 4, generator=torch.Generator().manual_seed(2))


class Towers(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(3)
        self.sides = nn.ModuleList(nn.Linear(4, 3) for _ in range(2))
        self.scale, self.dropout = nn.Parameter(torch.ones(1)), nn.Dropout(dropout)

    def forward(self, pairs):
        left, right = (side(self.dropout(pairs[:, n])) for n, side in enumerate(self.sides))
        return {"left": left, "right": right, "scale": self.scale.expand(len(pairs)) * 1}


def contrast(rows):
    scores = rows["scale"][:, None] * rows["left"] @ rows["right"].T
    return F.cross_entropy(scores, torch.arange(len(scores)))


def with_penalty(model, pairs):
    """Two targets a row, so that the count differs from the number of rows."""
    rows = model(pairs)
    return rows["left"].square().sum(), 2 * len(pairs), rows


RECIPE = {"model": Towers, "train_data": PAIRS, "collate": None, "coupled_loss": contrast}
RECIPE |= {"loss": lambda model, pairs: model(pairs), "micro_batch_size": 2}


@pytest.mark.parametrize(
    ("penalty", "layout"),
    [(0, {}), (1, {"workers": 2, "strategy": "fsdp"}), (1, {"workers": 3, "strategy": "zero3"})],
)
def test_the_weights_are_those_of_a_plain_loop_on_one_batch(train, penalty, layout):
    def whole_loss(model):
        rows = model(PAIRS)
        return contrast(rows) + penalty * rows["left"].square().sum() / 22

    model, losses = Towers(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(5):
        (loss := whole_loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    options = RECIPE | layout | ({"loss": with_penalty} if penalty else {})
    run = train(**options, global_batch_size=11, epochs=5, eval_data=PAIRS)
    assert run.column("loss") == pytest.approx(losses, abs=1e-5)
    assert largest_difference(run.weights, model.state_dict()) <= 1e-5
    assert run.column("eval_loss")[-1] == pytest.approx(whole_loss(model).item(), abs=1e-5)
    assert run.column("eval_coupled_loss")[-1] == pytest.approx(
        contrast(model(PAIRS)).item(), abs=1e-5
    )


def test_dropout_loaders_and_a_resume_change_nothing(train):
    options = RECIPE | {"model": lambda: Towers(0.3), "eval_data": PAIRS, "save_steps": 3}
    alone, run = train(**options), train(**options, workers=2, dataloader_workers=1)
    assert_same_run(run, alone)
    assert_same_run(train(**options, output_dir=rewind(run, 3).folder), alone)


OUTSIDE = torch.ones((), requires_grad=True)
OWN_GENERATOR = torch.Generator()
MISTAKES = {
    "has nothing to work on": {"loss": lambda model, x: (model(x)["left"].sum(), len(x))},
    "a tensor of one number": {"coupled_loss": lambda rows: (contrast(rows), 5)},
    "has no gradient": {"coupled_loss": lambda rows: contrast(rows).detach()},
    "a weight that it was not given": {"coupled_loss": lambda rows: contrast(rows) * OUTSIDE},
    "rows its first axis": {"loss": lambda m, x: {"left": m(x)["left"].flatten()}},
    "pad it to one shape": {"loss": lambda m, x: {"left": m(x)["left"][:, : len(x)]}},
    "different the second time": {
        "loss": lambda model, x: model(x + torch.randn(x.shape, generator=OWN_GENERATOR))
    },
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(train, message):
    with pytest.raises(isotrain.InputError, match=message):
        train(**RECIPE | MISTAKES[message])


def test_the_manuals_example_learns(tmp_path, monkeypatch, pooled_workers):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[3] / "docs/coupled-losses.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {"__name__": "example"})
    assert names["result"].metrics["loss"] < 0.5 * torch.tensor(64.0).log()
