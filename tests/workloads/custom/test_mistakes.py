"""Whatever is wrong with a user's code is named, and nothing hangs or passes in silence."""

import functools
import multiprocessing
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import isotrain
from isotrain.errors import InputError, WorkerError
from tests.support.network import NetworkGuard, loopback_torchrun
from tests.support.runs import assert_same_run, rewind
from tests.workloads.custom import cases

ROWS = cases.sequences(13)


def changed_loss(change):
    return {"loss": lambda model, batch: change(*cases.tagging_loss(model, batch)[:2])}


def optimizer(build, **changes):
    return {"optimizer": build, "learning_rate": None, **changes}


def squeezing_loss(model, batch):
    return *cases.tagging_loss(model, batch)[:2], {"first": batch[:, :1].squeeze()}


MISTAKES = {
    "must be a function that builds": {"model": nn.Linear(1, 1)},
    "not a str": {"model": "bert-base-cased"},
    "returned a NoneType": {"model": lambda: None},
    "has no values yet": {"model": lambda: nn.LazyLinear(1)},
    "is torch.float64": {"model": lambda: nn.Linear(1, 1).double()},
    "no parameter with requires_grad": {"model": nn.ReLU},
    "needs loss": {"loss": None},
    r"a function from \(model, batch\)": {"loss": nn.CrossEntropyLoss()},
    r"returned a tensor of shape \(\)": changed_loss(lambda total, count: total),
    r"its sum is a tensor of shape \(2,\)": changed_loss(lambda total, n: (total.expand(2), n)),
    "its count is -1": changed_loss(lambda total, count: (total, -1)),
    "has no gradient": changed_loss(lambda total, count: (total.detach(), count)),
    "not a model from outside": {"loss": lambda _, rows: cases.tagging_loss(cases.Tagger(), rows)},
    "a term called 'step'": changed_loss(lambda total, count: (total, count, {"step": 1})),
    "Return its sum": changed_loss(lambda total, count: (total, count, {"x": torch.ones(2)})),
    "has no rows": {"train_data": []},
    "is a DataLoader": {"train_data": torch.utils.data.DataLoader(ROWS)},
    "row_length gave 0.5": {"row_length": lambda row: 0.5},
    "Give row_length": {"micro_batch_tokens": 64},
    "Add eval_data": {"metrics": dict},
    "nothing to work on": {"metrics": dict, "eval_data": ROWS},
    "Keep its first axis": {"loss": squeezing_loss, "metrics": dict, "eval_data": ROWS[:5]},
    "which way accuracy improves": {"best_metric": "accuracy", "eval_data": ROWS},
    "mean 'accuracy'": {"best_metric": "acuracy", "higher_is_better": True, "eval_data": ROWS},
    "drop gradient_checkpointing": {"gradient_checkpointing": True},
    "Give optimizer as": {"optimizer": "lion"},
    "Drop learning_rate": {"optimizer": cases.sgd},
    "is given the model": optimizer(lambda parameters: torch.optim.Adam(parameters)),
    "leaves out blocks": optimizer(lambda model: torch.optim.Adam(model.head.parameters())),
    "LBFGS failed": optimizer(torch.optim.LBFGS),
    "Adafactor can't be resumed": optimizer(torch.optim.Adafactor),
    "Muon needs whole weights": optimizer(
        torch.optim.Muon, strategy="fsdp", model=lambda: nn.Linear(2, 2, bias=False)
    ),
    "BatchNorm can't train on": {
        "model": lambda: nn.BatchNorm1d(2),
        "train_data": torch.ones(5, 2),
        "loss": lambda model, batch: (model(batch).sum(), len(batch)),
    },
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(train, message):
    with pytest.raises(InputError, match=message):
        train(**MISTAKES[message])


def test_a_changed_recipe_is_refused_and_changed_code_is_named(train, capsys):
    folder = rewind(train(save_steps=3), 3).folder
    changes = {
        "--learning-rate was 0.3, now 0.1": {"learning_rate": 0.1},
        "--train-data was 13 rows": {"train_data": [ROWS[0] + 1, *ROWS[1:]]},
        "--model was fixed_tagger": {"model": functools.partial(cases.Tagger, dropout=0.1)},
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            train(output_dir=folder, **change)
    assert "The code of loss" not in capsys.readouterr().err
    train(output_dir=folder, **changed_loss(lambda total, count: (2 * total, count)))
    assert "The code of loss has changed" in capsys.readouterr().err


def test_a_dataset_with_a_generator_of_its_own_is_named(train, capsys):
    class Unseeded(cases.Masked):
        generator = random.Random()

        def __getitem__(self, row):
            return torch.tensor(self.generator.choices(range(7), k=30))

    train(train_data=Unseeded(5))
    assert "differs when read twice from the same seeds" in capsys.readouterr().err


def test_no_command_pretends_to_use_a_run_of_an_own_model(train, tmp_path):
    run = train()
    (tmp_path / "rows.csv").write_text("text,label\na,b\n")
    for place in (run.folder, run.model, run.checkpoint(6)):
        for command in (isotrain.evaluate, isotrain.predict):
            with pytest.raises(InputError, match=r"your own code.*model/model\.safetensors"):
                command(place, tmp_path / "rows.csv")
        with pytest.raises(InputError, match="your own code"):
            isotrain.export(place, tmp_path / "exported")
    with pytest.raises(InputError, match="max_steps=1"):
        isotrain.dry_run(model=cases.Tagger)


class Failing(cases.Masked):
    """Has more rows than are read to fingerprint it, so that only training meets the bad one."""

    def __init__(self, error):
        super().__init__(200)
        self.error = error

    def __getitem__(self, row):
        if row == 7:
            raise self.error("a bad file")
        return super().__getitem__(row)


@pytest.mark.parametrize(
    ("error", "layout"),
    [
        (IndexError, {}),
        (StopIteration, {}),
        (IndexError, {"dataloader_workers": 2}),
        (StopIteration, {"dataloader_workers": 2}),
        (ValueError, {"workers": 2, "dataloader_workers": 1, "max_failures": 3}),
        pytest.param(IndexError, {"workers": 2, "strategy": "fsdp"}, marks=pytest.mark.full),
    ],
)
def test_a_row_that_raises_ends_the_run_with_its_traceback(train, error, layout, capsys):
    expected = rf"(?s)^Reading row 7 of train_data failed.*__getitem__.*{error.__name__}: a bad"
    with pytest.raises(WorkerError, match=expected):
        train(train_data=Failing(error), global_batch_size=50, **layout)
    said = capsys.readouterr().err
    assert "Training on" in said
    assert "Restarting" not in said
    assert not multiprocessing.active_children()


@pytest.mark.full
def test_a_model_that_differs_between_workers_is_refused(train):
    def build():
        model = cases.fixed_tagger()
        nn.init.constant_(model.head.bias, random.SystemRandom().random())
        return model

    with pytest.raises(InputError, match=r"the start of head.bias: .*\(worker 1\)\nCreate the"):
        train(model=build, workers=2)


def penalised(weight_of):
    def loss(model, batch):
        total, count, _ = cases.tagging_loss(model, batch)
        return total + count * weight_of(model.blocks[1]).square().sum(), count

    return loss


BY_NAME = penalised(lambda block: block.weight)
BY_LISTING = penalised(lambda block: next(block.parameters()))


@pytest.mark.full
@pytest.mark.parametrize(
    ("strategy", "loss"), [("fsdp", BY_NAME), ("fsdp", BY_LISTING), ("zero3", BY_LISTING)]
)
def test_a_penalty_on_a_sharded_weight_is_refused(train, strategy, loss):
    with pytest.raises(InputError, match=r"blocks\.1\.weight is used outside"):
        train(loss=loss, workers=2, strategy=strategy)


@pytest.mark.full
def test_zero3_gathers_a_weight_that_a_penalty_reads_by_name(train):
    assert_same_run(train(loss=BY_NAME, workers=2, strategy="zero3"), train(loss=BY_NAME))


UNSEEDED_DATA = """
import isotrain, torch
from tests.workloads.custom import cases
rows = [*torch.randint(7, (9, 30))]
isotrain.train(model=cases.Tagger, train_data=rows, loss=cases.tagging_loss, output_dir="run")
"""


@pytest.mark.full
def test_data_that_differs_between_torchruns_processes_is_refused(tmp_path):
    command, variables = loopback_torchrun(2, tmp_path)
    (tmp_path / "script.py").write_text(UNSEEDED_DATA)
    variables["PYTHONPATH"] = str(Path(__file__).parents[3])
    environment = NetworkGuard(tmp_path).environment(os.environ | variables)
    done = subprocess.run(
        [*command, "script.py"], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode != 0
    assert re.search(r"train_data: .*\(worker 0\); .*\(worker 1\)", done.stderr)
