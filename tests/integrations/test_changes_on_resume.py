"""Each adapter refuses another learning rate or other rows, and nothing that is harmless."""

import json
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, get_worker_info

import isotrain
from isotrain import InputError
from isotrain.integrations.accelerate import Steps
from isotrain.integrations.row_sample import same_rows
from isotrain.integrations.rows import RowReader
from isotrain.integrations.transformers import Trainer, TrainingArguments
from tests.integrations.cases import launch

ROWS = [{"x": torch.tensor([row / 4, 1.0]), "labels": torch.tensor(row * 0.5)} for row in range(8)]
NEW_KEYS = "row_sample", "parameter_groups", "drop_last"


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x)[:, 0] - labels).square().mean()}

    def optimizer(self, rate):
        groups = [{"params": [self.layer.weight]}, {"params": [self.layer.bias], "lr": rate}]
        optimizer = torch.optim.SGD(groups, 0.1)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: done / 4)


def with_accelerate(rows, rate, resume):
    accelerator, model = Accelerator(), Line()
    steps = Steps(accelerator, DataLoader(rows, 2), global_batch_size=4)
    model, optimizer, schedule = accelerator.prepare(model, *model.optimizer(rate))
    if resume:
        accelerator.load_state("saved")
    for _ in range(steps.epochs_done, 1 + resume):
        for step in steps:
            for batch in step:
                step.backward(model(**batch)["loss"])
            optimizer.step()
            schedule.step()
    if not resume:
        accelerator.save_state("saved")
    return step.number


def with_trainer(rows, rate, resume):
    model, saves = Line(), {"save_strategy": "no" if resume else "epoch"}
    arguments = TrainingArguments("saved", 2, num_train_epochs=1 + resume, **saves)
    trainer = Trainer(
        model, arguments, None, rows, optimizers=model.optimizer(rate), global_batch_size=4
    )
    return trainer.train(resume).global_step


def with_lightning(rows, rate, resume, name="ddp"):
    import lightning as L

    from tests.integrations.test_lightning import trainer_for

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = Line()

        def training_step(self, batch):
            return self.line(**batch)["loss"]

        def configure_optimizers(self):
            optimizer, schedule = self.line.optimizer(rate)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    trainer = trainer_for(name, 4, max_epochs=1 + resume)
    trainer.fit(Module(), DataLoader(rows, 2), ckpt_path="saved" if resume else None)
    if not resume:
        trainer.save_checkpoint("saved")
    return trainer.global_step


def with_zero(*arguments):
    return with_lightning(*arguments, name="zero2")


def with_fsdp(*arguments):
    return with_lightning(*arguments, name="fsdp")


LIGHTNING = pytest.param(with_lightning, marks=pytest.mark.slow)
SHARDED = [pytest.param(fit, marks=pytest.mark.full) for fit in (with_zero, with_fsdp)]


@pytest.mark.parametrize("fit", [with_accelerate, with_trainer, LIGHTNING, *SHARDED])
def test_another_rate_or_other_rows_are_refused(fit):
    workers = 2 if fit is with_zero else 1
    assert launch(fit, ROWS, 0.2, False, workers=2).value == 2
    assert launch(fit, ROWS, 0.2, True, workers=workers).value == 4
    with pytest.raises(InputError, match=r"learning_rate of parameter group 1 was 0\.2, now 0\.3"):
        launch(fit, ROWS, 0.3, True, workers=workers)
    for rows in (ROWS[::-1], [*ROWS[:5], ROWS[5] | {"labels": torch.tensor(2.6)}, *ROWS[6:]]):
        with pytest.raises(InputError, match=r"content or order differs(?s:.*)start a new run"):
            launch(fit, rows, 0.2, True, workers=workers)


def test_a_checkpoint_from_before_these_checks_resumes():
    launch(with_trainer, ROWS, 0.2, False)
    path = Path("saved/checkpoint-2/isotrain_recipe.json")
    recipe = json.loads(path.read_text())
    path.write_text(json.dumps({key: recipe[key] for key in recipe.keys() - set(NEW_KEYS)}))
    assert launch(with_trainer, ROWS, 0.2, True).value == 4


@pytest.mark.parametrize("asks_first", [True, False])
def test_a_rate_that_the_loop_sets_by_hand_is_no_change(asks_first):
    def work(epochs):
        accelerator, model = Accelerator(), Line()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        steps = Steps(accelerator, DataLoader(ROWS, 4), global_batch_size=4)
        if epochs > 1:
            accelerator.load_state("saved")
        for epoch in range(steps.epochs_done if asks_first or epochs > 1 else 0, epochs):
            optimizer.param_groups[0]["lr"] = 0.01 / (epoch + 1)
            for step in steps:
                for batch in step:
                    step.backward(model(**batch)["loss"])
        accelerator.save_state("saved")
        return step.number

    assert [launch(work, epochs).value for epochs in (1, 2, 3)] == [2, 4, 6]


def test_workers_with_different_rows_are_announced(tmp_path):
    def work():
        with_accelerate(ROWS[:: -1 if isotrain.current_worker().rank else 1], 0.2, False)

    launch(work, workers=2, output_dir="run")
    logs = "".join(path.read_text() for path in Path("run/logs").rglob("*") if path.is_file())
    assert "Workers 0 and 1 have different training rows" in logs


def sample(rows, **options):
    return RowReader(DataLoader(rows, **options), 0, "train_data").sample()


def same(first, second):
    one, other = sample(first).parts, sample(second).parts
    assert one
    assert other
    return same_rows(one, other)


class Computed:
    def __init__(self, read, rows=10):
        self.read, self.rows = read, rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return self.read(row)


def test_augmentation_moved_files_and_rounding_are_no_change():
    augmented = Computed(lambda _: (random.random(), np.random.rand(3), torch.rand(2)))
    assert same(augmented, augmented)
    for old, new in [("/a/b c/", "/d/"), ("data/", "../x/data/"), ("s3://a/", "/mnt/")]:
        assert same([{"file": f"{old}1.jpg"}], [{"file": f"{new}1.jpg"}])
        assert not same([{"file": f"{old}1.jpg"}], [{"file": f"{old}2.jpg"}])
    values = torch.randn(100, 1000, generator=torch.Generator().manual_seed(0)) * 1e4
    assert same(values, values.nextafter(values * 2))
    changed = values.clone()
    changed[50, 500] *= 1.1
    assert not same(values, changed)


def hub_style(labels):
    datasets = pytest.importorskip("datasets")
    ids = [[n, 2][: n % 3] for n in range(len(labels))]
    return datasets.Dataset.from_dict({"ids": ids, "text": list(map(str, ids)), "label": labels})


@pytest.mark.parametrize(
    "make",
    [
        lambda labels: [{"label": label} for label in labels],
        lambda labels: TensorDataset(torch.ones(len(labels), 3), torch.tensor(labels) / 10),
        lambda labels: Subset(labels, torch.arange(1, len(labels))),
        hub_style,
        lambda labels: hub_style(labels).shuffle(0),
    ],
    ids=["list", "tensors", "subset", "arrow", "shuffled arrow"],
)
def test_one_changed_label_among_many_stored_rows_is_a_change(make):
    assert not same(*(make([0] * 2999 + [last]) for last in (0, 1)))


def test_the_same_rows_in_another_container_are_no_change(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = hub_style([0] * 300)
    rows.save_to_disk(tmp_path / "moved", num_shards=3)
    narrow = rows.cast_column("ids", datasets.List(datasets.Value("int16")))
    for other in (datasets.load_from_disk(tmp_path / "moved"), narrow, rows.to_list()):
        assert same(rows, other)
    assert not same(rows, hub_style([0] * 299 + [1]).to_list())


@pytest.mark.parametrize(("values", "reads"), [(1, 2048), (70_000, 128)])
def test_the_rows_that_are_read_depend_on_their_size_and_not_on_time(monkeypatch, values, reads):
    read = []
    rows = Computed(lambda row: read.append(row) or bytes(values), 10**12)
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * len(read))
    sample(rows)
    assert len(read) == reads
    assert max(read) > 0.98 * len(rows)


MODULE_GENERATOR = np.random.RandomState(0)


def test_sampling_moves_no_generator_and_says_what_it_cannot_check():
    own, in_closure, of_torch = np.random.default_rng(0), random.Random(0), torch.Generator()

    def draw(_):
        numbers = own.random(), in_closure.random(), MODULE_GENERATOR.rand()
        return *numbers, torch.rand((), generator=of_torch).item()

    def states():
        kept = own.bit_generator.state, in_closure.getstate(), of_torch.get_state().tolist()
        arrays = (generator.get_state()[1:3] for generator in (np.random, MODULE_GENERATOR))
        others = [(array.tolist(), place) for array, place in arrays]
        return kept, others, random.getstate(), torch.get_rng_state().tolist()

    before, found = states(), sample(Computed(draw))
    assert states() == before
    assert found.parts == {}
    assert "can't check that the rows are unchanged" in found.notices[0]


def test_rows_that_need_a_loader_process_are_read_in_one():
    rows = Computed(lambda row: row + get_worker_info().id)
    assert sample(rows, num_workers=1).parts == sample(Computed(int)).parts
    assert "Sampling the rows failed with AttributeError" in sample(rows).notices[0]
