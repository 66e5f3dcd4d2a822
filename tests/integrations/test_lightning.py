import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import isotrain
from isotrain import InputError, RunError
from isotrain.integrations.lightning import strategy
from tests.integrations import cases
from tests.integrations.cases import Job, assert_same, launch, plain_pytorch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

STRATEGIES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


class Module(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.model = job.model()
        self.rows = torchmetrics.SumMetric()
        self.losses, self.outputs = [], []

    def forward(self, batch):
        return self.model(**batch).loss

    def training_step(self, batch, batch_idx):
        loss = self(batch)
        self.log("loss", loss)
        return {"loss": loss}

    def on_train_batch_end(self, *_):
        self.losses.append(self.trainer.callback_metrics["loss"].item())

    def validation_step(self, batch, batch_idx):
        self.rows.update(len(batch["labels"]))
        self.outputs.append(len(batch["labels"]))
        self.log_dict({"val_loss": self(batch), "metric_rows": self.rows})
        self.log("logged_rows", float(len(batch["labels"])), reduce_fx="sum")

    def on_validation_epoch_end(self):
        self.log("listed_rows", float(sum(self.outputs)), reduce_fx="sum", sync_dist=True)
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer, schedule = cases.optimizer_and_schedule(self)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def whole_weights(module, name):
    if name == "fsdp":
        return torch.cat([p.full_tensor().detach().flatten() for p in module.parameters()])
    if name == "zero3":
        shards = [(p.ds_tensor, p.ds_numel) for p in module.parameters()]
        gathered = [(module.all_gather(shard.detach()), size) for shard, size in shards]
        return torch.cat([parts.flatten()[:size] for parts, size in gathered])
    return cases.flat_weights(module)


def trainer_for(name, global_batch_size=cases.GLOBAL_BATCH, count_targets=None, **options):
    own = strategy(name, global_batch_size=global_batch_size, count_targets=count_targets)
    options = QUIET | {"max_epochs": cases.EPOCHS, "accelerator": "cpu"} | options
    return L.Trainer(strategy=own, **options)


def fit(job, name, resume=None, saves=False, **options):
    callbacks = [ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)] * saves
    options |= {"callbacks": callbacks, "enable_checkpointing": saves}
    module, trainer = Module(job), trainer_for(name, **options)
    trainer.fit(module, job.train_loader(), job.eval_loader(), ckpt_path=resume)
    return {
        "losses": module.losses,
        "weights": whole_weights(module, name),
        "eval_loss": trainer.callback_metrics["val_loss"].item(),
    }


@pytest.mark.parametrize(
    ("name", "workers"),
    [("ddp", 1), *((name, 2) for name in STRATEGIES)]
    + [full(name, 1) for name in STRATEGIES[1:]]
    + [full(name, 3) for name in STRATEGIES],
)
def test_it_matches_plain_pytorch_and_validates_each_row_once(name, workers):
    result = launch(fit, Job(), name, workers=workers)
    assert_same(result.value, plain_pytorch(Job()))
    rows = dict.fromkeys(["metric_rows", "logged_rows", "listed_rows"], 5)
    assert result.metrics.items() >= ({"epoch": 1, "step": 6} | rows).items()
    assert result.checkpoint is None


@pytest.mark.parametrize("name", ["ddp", "fsdp", full("zero1"), full("zero2"), "zero3"])
def test_clipping_uses_the_whole_steps_norm(name):
    job = Job("classifier")
    outcome = launch(lambda: fit(job, name, gradient_clip_val=0.2), workers=2).value
    assert_same(outcome, plain_pytorch(job, max_grad_norm=0.2))


@pytest.mark.parametrize("name", ["ddp", "fsdp", full("zero1"), full("zero2"), "zero3"])
def test_bf16_means_autocast_over_fp32_weights_in_every_strategy(name):
    def work(name):
        return fit(Job(), name, precision="bf16-mixed", max_epochs=1, limit_train_batches=1)

    outcome, alone = launch(work, name, workers=2).value, launch(work, "ddp").value
    assert outcome["losses"] == pytest.approx(alone["losses"], abs=1e-4)
    assert outcome["losses"][0] != pytest.approx(plain_pytorch(Job())["losses"][0], abs=1e-5)
    torch.testing.assert_close(outcome["weights"], alone["weights"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["ddp", "fsdp", full("zero1"), "zero2", full("zero3")])
def test_dropout_and_resuming_do_not_depend_on_the_workers(name):
    job = Job(noisy=True)
    alone = launch(fit, job, "ddp").value
    together = launch(fit, job, name, None, True, workers=2, output_dir="run")
    assert_same(together.value, alone)
    workers = 2 if name.startswith("zero") else 1
    first_epoch = Path(together.checkpoint).with_name("checkpoint-000001") / "checkpoint.ckpt"
    for path, step in [(first_epoch, 3), *((f"saved/step={n}.ckpt", n) for n in (2, 3, 4))]:
        resumed = launch(fit, job, name, path, workers=workers)
        assert_same(resumed.value, alone, cases.STEPS - step)
        assert (resumed.metrics["epoch"], resumed.metrics["step"]) == (1, 6)
    if name == "ddp":
        with pytest.raises(InputError, match="global_batch_size was 5, now 4"):
            launch(lambda: fit(job, name, first_epoch, global_batch_size=4))
    if name == "zero2":
        with pytest.raises(InputError, match="saved by 2 workers, so 1 can't load it"):
            launch(fit, job, name, first_epoch)


@pytest.mark.parametrize("name", ["ddp", "fsdp", full("zero1"), full("zero2"), "zero3"])
def test_a_fitted_trainer_can_save_validate_and_predict(name):
    class Predicting(Module):
        def test_step(self, batch):
            self.log("test_loss", self(batch))

        def predict_step(self, batch):
            return self.model(batch["input_ids"]).logits

    def work():
        job = Job()
        module, trainer = Predicting(job), trainer_for(name, enable_checkpointing=False)
        trainer.fit(module, job.train_loader())
        trainer.save_checkpoint("after.ckpt")
        hooks = [hook for each in module.modules() for hook in each._forward_pre_hooks.values()]
        assert "ModuleOrder" not in repr(hooks)
        (scores,) = trainer.validate(module, job.eval_loader(), verbose=False)
        (tested,) = trainer.test(module, job.eval_loader(), verbose=False)
        assert tested["test_loss"] == pytest.approx(scores["val_loss"])
        return scores["val_loss"], [*map(len, trainer.predict(module, job.eval_loader()))]

    result = launch(work, workers=2)
    assert result.value == (pytest.approx(plain_pytorch(Job())["eval_loss"], abs=1e-4), [2, 2, 1])
    assert result.metrics.items() >= {"step": 6, "val_loss": result.value[0]}.items()
    assert Path("after.ckpt").exists()


def test_a_run_that_was_stopped_within_an_epoch_resumes_to_its_full_length():
    job = Job(noisy=True)

    def stop_early():
        trainer_for("ddp", max_steps=2).fit(Module(job), job.train_loader(), job.eval_loader())

    stopped = launch(stop_early, output_dir="run")
    resumed = launch(fit, job, "ddp", Path(stopped.checkpoint, "checkpoint.ckpt"), workers=2)
    assert_same(resumed.value, launch(fit, job, "ddp").value, cases.STEPS - 2)
    assert [(report["epoch"], report["step"]) for report in resumed.history] == [(0, 3), (1, 6)]


def test_count_targets_weights_each_batch():
    job = Job("classifier")
    outcome = launch(lambda: fit(job, "ddp", count_targets=lambda batch: 1), workers=2).value
    assert outcome["losses"][0] == pytest.approx(cases.first_mean_of_means(job), abs=1e-5)


def test_limits_count_steps_and_batches_on_any_layout():
    def work():
        return fit(Job(noisy=True), "ddp", limit_train_batches=2, limit_val_batches=1)

    together = launch(work, workers=2)
    assert_same(together.value, launch(work).value, last_steps=4)
    assert together.metrics["metric_rows"] == 2


class Branching(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)])

    def training_step(self, batch):
        return self.heads[int(batch)](torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_path_that_depends_on_the_data_trains_under_ddp_and_stops_a_sharded_strategy():
    def work(name):
        module = Branching()
        before = cases.flat_weights(module)
        trainer = trainer_for(name, 2, max_epochs=1, enable_checkpointing=False)
        try:
            trainer.fit(module, DataLoader([0, 1]))
        except RunError as error:
            return str(error)
        return (before - cases.flat_weights(module)).tolist()

    assert launch(work, "ddp", workers=2).value == pytest.approx([0.05] * 4, abs=1e-6)
    assert 'Use strategy("ddp")' in launch(work, "fsdp", workers=2).value


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"accumulate_grad_batches": 2}, "Remove accumulate_grad_batches"),
        ({"limit_val_batches": 0.5}, "A fraction for limit_val_batches"),
        ({"overfit_batches": 1}, "overfit_batches"),
        ({"sync_batchnorm": True}, "sync_batchnorm"),
    ],
)
def test_trainer_settings_that_can_not_be_honoured_are_refused(options, reason):
    with pytest.raises(InputError, match=reason):
        launch(lambda: fit(Job(), "ddp", **options))


@pytest.mark.parametrize(
    ("changes", "loaders", "reason"),
    [
        ({"automatic_optimization": False}, 1, "automatic_optimization=False"),
        ({"training_step": lambda self, batch: None}, 1, "returned None"),
        ({"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())}, 1, "LBFGS"),
        ({}, 2, "one DataLoader"),
    ],
)
def test_modules_that_can_not_be_honoured_are_refused(changes, loaders, reason):
    module, loader = type("Changed", (Branching,), changes)(), DataLoader([0, 1])
    with pytest.raises(InputError, match=reason):
        launch(lambda: trainer_for("ddp").fit(module, loader if loaders == 1 else [loader] * 2))


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"precision": "bf16-true"}, "another meaning"),
        ({"configure_gradient_clipping": lambda *_: None}, {}, "would have no effect"),
        (
            {"configure_optimizers": lambda self: torch.optim.Adafactor(self.parameters())},
            {},
            "Adafactor might step differently",
        ),
    ],
)
def test_what_deepspeed_would_train_differently_is_refused(changes, options, reason):
    module = type("Changed", (Branching,), changes)()
    with pytest.raises(InputError, match=reason):
        launch(lambda: trainer_for("zero2", **options).fit(module, DataLoader([0, 1])))


def test_training_data_that_changes_size_between_epochs_is_refused():
    class Growing(Branching):
        def train_dataloader(self):
            return DataLoader([0] * (2 + self.current_epoch))

    with pytest.raises(InputError, match="An epoch had 2 steps and now has 3"):
        launch(lambda: trainer_for("ddp", 1, reload_dataloaders_every_n_epochs=1).fit(Growing()))


OUTSIDE_LAUNCH = """
import contextlib, os, sys, torch
from tests.integrations.test_lightning import Branching, DataLoader, trainer_for
from tests.support.network import beyond_loopback, listening_sockets

class Failing(Branching):
    def training_step(self, batch):
        raise KeyError

def globals_now():
    return dict(os.environ), sys.excepthook, torch.nn.functional.linear

torch.optim.SGD([torch.zeros(1)])  # The first optimiser makes torch set variables of its own.
before = globals_now()
for name in ("ddp", "fsdp", "zero3"):
    for module in (Branching(), Failing()):
        with contextlib.suppress(KeyError):
            trainer_for(name, 1, enable_checkpointing=False).fit(module, DataLoader([0]))
        assert globals_now() == before, (name, before[0].items() ^ os.environ.items())
        assert beyond_loopback(listening_sockets(os.getpid())) == []
"""


def test_outside_launch_a_fit_stays_on_loopback_and_leaves_no_setting_behind(
    pytestconfig, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    subprocess.run([sys.executable, "-c", OUTSIDE_LAUNCH], check=True)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr(isotrain.integrations.lightning, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "\.\[lightning,deepspeed\]"'):
        strategy("zero2", global_batch_size=4)
    with pytest.raises(InputError, match="Did you mean 'fsdp'"):
        strategy("fsdp2", global_batch_size=4)
