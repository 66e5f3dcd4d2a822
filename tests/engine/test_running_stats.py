"""BatchNorm's running statistics are those of one process that runs the micro-batches in order."""

import pytest
import torch
from torch import nn

import isotrain
from isotrain.engine.order import RowOrder
from tests.support.runs import Run, assert_same_run, largest_difference, rewind

ROWS = torch.randn(20, 3, 4, generator=torch.Generator().manual_seed(1)) * 3 + 2
OPTIONS = {"global_batch_size": 12, "micro_batch_size": 4, "min_micro_batches": 1, "epochs": 2}
OPTIONS |= {"optimizer": "sgd", "learning_rate": 0.01, "lr_scheduler": "constant"}
OPTIONS |= {"max_grad_norm": 0, "threads_per_worker": 1, "save_steps": 2}


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = nn.Conv1d(3, 3, 1, bias=False)
        self.twice, self.averaging = (
            nn.BatchNorm1d(3, momentum=0.3),
            nn.BatchNorm1d(3, momentum=None),
        )
        self.instance = nn.InstanceNorm1d(3, track_running_stats=True)
        self.frozen = nn.BatchNorm1d(3)

    def train(self, mode=True):
        super().train(mode).frozen.eval()
        return self

    def forward(self, x):
        x = self.mix(x)
        normed = self.twice(self.twice(x) ** 2) + self.averaging(x) * self.instance(x)
        return (normed + self.frozen(x)).mean((1, 2))


def loss(model, x):
    return (model(x) - x[:, 0, 0]).square().sum(), len(x)


@pytest.fixture
def train(tmp_path, pooled_workers):
    def train(name, **changes):
        data = {"model": Normed, "train_data": ROWS, "eval_data": ROWS, "loss": loss}
        return Run(
            tmp_path / name, isotrain.train(**OPTIONS | data | changes, output_dir=tmp_path / name)
        )

    return train


@pytest.mark.parametrize(
    ("workers", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp"), (3, "ddp"), (2, "zero3")]
)
def test_they_are_those_of_a_plain_loop_on_any_layout(train, workers, strategy):
    model = Normed().train()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, 5):
        rows = ROWS[RowOrder(20, 12, seed=0).rows_of(step)]
        for part in rows.split(4):
            (loss(model, part)[0] / len(rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    run = train("run", workers=workers, strategy=strategy)
    assert run.weights["twice.num_batches_tracked"] == 20
    assert largest_difference(run.weights, model.state_dict()) <= 1e-5
    assert run.column("eval_loss")[-1] == pytest.approx(
        loss(model.eval(), ROWS)[0].item() / 20, rel=1e-5
    )


def test_an_exact_run_has_the_same_bits_through_a_resume(train):
    alone = train("alone", exact=True)
    sharded = train("sharded", exact=True, workers=2, strategy="fsdp")
    assert sharded.model_bytes == alone.model_bytes
    rewind(sharded, 2)
    assert train("sharded", exact=True, workers=2).model_bytes == alone.model_bytes


def test_the_first_round_of_a_coupled_loss_is_not_counted(train):
    def with_summary(model, x):
        return *loss(model, x), {"first": model.mix(x)[:, 0, 0]}

    coupled = train("coupled", loss=with_summary, coupled_loss=lambda rows: 0 * rows["first"].sum())
    assert_same_run(coupled, train("plain"))
