import numpy as np
import pytest
import torch
import transformers

import isotrain
from isotrain import InputError
from isotrain.integrations.transformers import Trainer
from tests.integrations import cases
from tests.integrations.cases import Job, assert_same, launch, plain_pytorch


class StepCounter(transformers.TrainerCallback):
    steps = 0

    def on_step_end(self, *_, **__):
        self.steps += 1


def build(job, trainer=Trainer, options=None, **changes):
    arguments = {
        "output_dir": "out",
        "per_device_train_batch_size": cases.MICRO_BATCH,
        "per_device_eval_batch_size": cases.MICRO_BATCH,
        "num_train_epochs": cases.EPOCHS,
        "train_sampling_strategy": "random" if job.noisy else "sequential",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "include_num_input_tokens_seen": "non_padding",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    model = job.model()
    defaults = {"global_batch_size": cases.GLOBAL_BATCH}
    defaults["optimizers"] = cases.optimizer_and_schedule(model)
    return trainer(
        model,
        transformers.TrainingArguments(**arguments | changes),
        cases.collate,
        job.train_rows,
        job.eval_rows,
        **defaults | (options or {}),
    )


def fit(job, resume=None, **changes):
    trainer, counter = build(job, **changes), StepCounter()
    trainer.add_callback(counter)
    trainer.train(resume)
    logs = [log for log in trainer.state.log_history if "loss" in log][-counter.steps :]
    return {
        "losses": [log["loss"] for log in logs],
        "progress": [(log["epoch"], log["num_input_tokens_seen"]) for log in logs],
        "weights": cases.flat_weights(trainer.model),
        "eval_loss": trainer.evaluate()["eval_loss"],
        "predicted": trainer.predict(job.eval_rows),
    }


@pytest.mark.parametrize("workers", [1, 2, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ["lm", "classifier"])
def test_it_matches_plain_pytorch_and_evaluates_each_row_once(kind, workers):
    job = Job(kind)
    outcome, expected = launch(fit, job, workers=workers).value, plain_pytorch(job)
    assert_same(outcome, expected)
    predicted = outcome["predicted"]
    assert np.array_equal(predicted.label_ids, cases.collate(list(job.eval_rows))["labels"])
    if kind == "classifier":
        np.testing.assert_allclose(predicted.predictions, expected["logits"], atol=1e-4)
        assert outcome["progress"][-1] == (2.0, cases.EPOCHS * sum(cases.TRAIN_LENGTHS))


def test_dropout_and_resuming_do_not_depend_on_the_workers():
    job = Job(noisy=True)
    alone = launch(lambda: fit(job, save_strategy="steps", save_steps=1)).value
    together = launch(fit, job, workers=2).value
    assert_same(together, alone)
    assert together["progress"] == alone["progress"]
    for step in (3, 4):
        resumed = launch(fit, job, f"out/checkpoint-{step}", workers=2).value
        assert_same(resumed, alone, cases.STEPS - step)
    with pytest.raises(InputError, match="seed was 42, now 1"):
        launch(lambda: fit(job, "out/checkpoint-4", seed=1))


def test_metrics_and_checkpoints_reach_the_result_and_a_second_launch_goes_on():
    def work(epochs):
        options = {"compute_metrics": lambda seen: {"rows": len(seen.label_ids)}}
        trainer = build(Job(), options=options, save_strategy="epoch", num_train_epochs=epochs)
        trainer.train(isotrain.current_worker().latest_checkpoint())

    first = launch(work, 1, workers=2, output_dir="run")
    assert first.metrics.items() >= {"step": 3, "epoch": 1.0, "eval_rows": 5}.items()
    assert {"loss", "eval_loss", "train_loss"} <= first.metrics.keys()
    second = launch(work, 2, workers=2, output_dir="run")
    assert [report["step"] for report in second.history] == [1, 2, 3, 4, 5, 6, 6]
    model = transformers.AutoModelForCausalLM.from_pretrained(second.checkpoint)
    expected = plain_pytorch(Job())["weights"]
    torch.testing.assert_close(cases.flat_weights(model), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("steps", [3, 4])
def test_launching_a_finished_run_again_changes_nothing(steps):
    def work():
        trainer = build(Job(), save_strategy="steps", save_steps=steps, max_steps=steps)
        trainer.train(isotrain.current_worker().latest_checkpoint())
        return trainer.state.global_step

    first, again = (launch(work, output_dir="run") for _ in range(2))
    # The closing report came after the last checkpoint, so it is not kept.
    assert (again.value, again.history) == (steps, first.history[:-1])
    assert again.metrics["loss"] == first.metrics["loss"]


def test_count_targets_weights_each_batch():
    job, options = Job("classifier"), {"count_targets": lambda batch: 1}
    outcome = launch(lambda: fit(job, options=options), workers=2).value
    assert outcome["losses"][0] == pytest.approx(cases.first_mean_of_means(job), abs=1e-5)


def summed_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


class MeanLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


@pytest.mark.parametrize(
    "own", [{"trainer": MeanLoss}, {"options": {"compute_loss_func": summed_loss}}]
)
def test_a_loss_of_the_users_own_gets_the_same_scale(own):
    assert_same(launch(lambda: fit(Job(), **own), workers=2).value, plain_pytorch(Job()))


@pytest.mark.parametrize(
    "setting",
    [
        {"gradient_accumulation_steps": 2},
        {"average_tokens_across_devices": False},
        {"batch_eval_metrics": True},
    ],
)
def test_what_can_not_be_honoured_is_refused(setting):
    with pytest.raises(InputError, match=f"Remove {next(iter(setting))}"):
        launch(lambda: build(Job(), **setting))


def test_a_loader_of_the_users_own_is_refused():
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return Job().train_loader()

    with pytest.raises(InputError, match="get_train_dataloader is overridden"):
        launch(lambda: build(Job(), OwnLoader).train())
