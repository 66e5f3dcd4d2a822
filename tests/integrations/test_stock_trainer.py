"""Trainer scripts in which only the import was changed."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from isotrain import InputError
from isotrain.integrations import transformers as adapted
from isotrain.integrations.transformers import Trainer
from tests.integrations import cases
from tests.integrations.cases import Job, assert_same, launch
from tests.integrations.test_transformers import build, fit

STOCK = {"global_batch_size": None}
NO_OPTIMIZER = STOCK | {"optimizers": (None, None)}
SAVES = {"save_strategy": "steps", "save_steps": 1}


def stock_fit(resume=None, accumulation=1, **changes):
    changes = {"options": STOCK, "gradient_accumulation_steps": accumulation} | changes
    return fit(Job(noisy=True), resume, **changes)


def assert_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_a_whole_import_line_can_be_changed():
    from isotrain.integrations.transformers import AutoTokenizer, TrainingArguments

    assert AutoTokenizer is transformers.AutoTokenizer
    assert TrainingArguments is transformers.TrainingArguments
    assert not hasattr(adapted, "NoSuchName")


@pytest.mark.parametrize("drop_last", [False, True])
def test_it_takes_the_steps_that_the_stock_trainer_takes(drop_last):
    def weights(kind, accumulation):
        model, job = Job().model(), Job()
        arguments = transformers.TrainingArguments(
            "out",
            per_device_train_batch_size=3 if drop_last else 2,
            gradient_accumulation_steps=accumulation,
            dataloader_drop_last=drop_last,
            train_sampling_strategy="sequential",
            optim="sgd",
            learning_rate=0.05,
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = [job.train_rows[row] for row in range(2, 10 if drop_last else 11)]
        trainer = kind(model, arguments, cases.collate, rows)
        trainer._loss_shifts_labels = True  # It misses GPT-2's.
        return trainer.train().global_step, cases.flat_weights(model)

    steps, expected = launch(weights, transformers.Trainer, 2).value
    assert steps == (3 if drop_last else 9)
    for workers, accumulation in [(1, 2), (2, 1)]:
        outcome = launch(weights, Trainer, accumulation, workers=workers).value
        assert outcome[0] == steps
        assert_weights(outcome[1], expected)


def test_the_batch_size_is_announced_and_kept_on_other_workers(capsys):
    together = launch(lambda: stock_fit(**SAVES), workers=2).value
    assert_same(launch(lambda: stock_fit(accumulation=2)).value, together)
    assert (
        "The global batch size is 4 (per_device_train_batch_size 2 x "
        "gradient_accumulation_steps 2 x 1 worker)"
    ) in capsys.readouterr().out
    assert_same(launch(lambda: stock_fit("out/checkpoint-2", **SAVES)).value, together, 4)
    assert "Keeping the checkpoint's global batch size of 4, so" in capsys.readouterr().out
    # The resumed run's own checkpoints keep it too, and a matching accumulation is accepted.
    assert_same(launch(stock_fit, "out/checkpoint-4").value, together, 2)
    assert_same(launch(stock_fit, "out/checkpoint-4", 2).value, together, 2)
    with pytest.raises(InputError, match=r"was 2 x 1, now 2 x 3, .* from 4 to 6"):
        launch(stock_fit, "out/checkpoint-4", 3)


def test_smaller_micro_batches_with_more_accumulation_resume_with_a_notice(capsys):
    unbroken = launch(lambda: fit(Job(), options=STOCK, per_device_train_batch_size=4, **SAVES))
    smaller = {"options": STOCK, "gradient_accumulation_steps": 2}
    assert_same(launch(lambda: fit(Job(), "out/checkpoint-2", **smaller)).value, unbroken.value, 4)
    assert "micro_batch_size was 4, now 2" in capsys.readouterr().out


def test_a_process_with_several_gpus_takes_the_batch_of_all_of_them(capsys):
    class TwoGpus(Trainer):
        def __init__(self, model, args, *others, **options):
            args._n_gpu = 2
            super().__init__(model, args, *others, **options)

    assert_same(launch(lambda: stock_fit(trainer=TwoGpus)).value, launch(stock_fit, None, 2).value)
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().out


def test_arguments_that_only_affect_speed_are_set_aside_with_a_notice(capsys):
    job = Job(noisy=True)
    unbroken = launch(lambda: fit(job, **SAVES)).value
    aside = {"auto_find_batch_size": True, "ignore_data_skip": True}
    aside["train_sampling_strategy"] = "group_by_length"
    assert_same(launch(lambda: fit(job, "out/checkpoint-2", **aside)).value, unbroken, 4)
    assert capsys.readouterr().out.count("is not applied") == 3


def test_resuming_skips_a_half_written_checkpoint_and_saves_the_users_arguments():
    unbroken = launch(lambda: stock_fit(**SAVES), workers=2).value
    shutil.rmtree("out/checkpoint-6")
    Path("out/checkpoint-5/trainer_state.json").unlink()
    assert_same(launch(lambda: stock_fit(True, **SAVES)).value, unbroken, 2)
    saved = torch.load("out/checkpoint-6/training_args.bin", weights_only=False)
    assert saved.gradient_accumulation_steps == 1


def test_a_checkpoint_that_cannot_give_the_same_model_says_so(capsys):
    launch(lambda: stock_fit(save_only_model=True, max_steps=1, **SAVES))
    Path("out/checkpoint-1/isotrain_recipe.json").unlink()
    launch(lambda: stock_fit(True, max_steps=2))
    printed = capsys.readouterr().out
    assert "has no optimizer.pt" in printed
    assert "was not saved by isotrain's Trainer" in printed


def test_early_stopping_stops_at_the_same_step_after_a_resume(capsys):
    def last_step(resume):
        options = STOCK | {"compute_metrics": lambda _: {"score": 1.0}}
        options["callbacks"] = [transformers.EarlyStoppingCallback(3)]
        best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
        best["eval_on_start"] = True
        trainer = build(Job(), options=options, eval_strategy="steps", **best, **SAVES)
        return trainer.train(resume).global_step

    resumes = [None, "out/checkpoint-2", "out/checkpoint-4"]
    assert [launch(last_step, resume).value for resume in resumes] == [4, 4, 4]
    assert capsys.readouterr().out.count("raise early_stopping_patience") == 1


def test_a_trainer_that_is_used_again_notices_its_changed_arguments():
    def work():
        trainer = build(Job(), options=NO_OPTIMIZER, **SAVES)
        trainer.train()
        expected = cases.flat_weights(trainer.model).clone()
        for name, value, line in [
            ("learning_rate", 1e-3, "learning_rate was 5e-05, now 0.001"),
            ("weight_decay", 0.1, "weight_decay was 0.0, now 0.1"),
            ("lr_scheduler_type", "reduce_lr_on_plateau", "was linear, now reduce_lr_on_plateau"),
            ("dataloader_drop_last", True, "drop_last was False, now True"),
        ]:
            before = getattr(trainer.args, name)
            setattr(trainer.args, name, value)
            with pytest.raises(InputError, match=line):
                trainer.train("out/checkpoint-2")
            setattr(trainer.args, name, before)
        trainer.train("out/checkpoint-2")
        assert torch.equal(cases.flat_weights(trainer.model), expected)

    launch(work)


def test_another_schedule_takes_effect_on_a_resume_as_in_the_stock_trainer(capsys):
    def rates(kind):
        for resume, changes in [
            (None, SAVES),
            ("out/checkpoint-2", {"lr_scheduler_type": "cosine", "warmup_steps": 4}),
        ]:
            arguments = {"max_steps": 6, "logging_steps": 1, "disable_tqdm": True} | changes
            arguments = transformers.TrainingArguments("out", 2, **arguments)
            trainer = kind(Job("classes").model(), arguments, cases.collate, Job("").train_rows)
            trainer.train(resume)
        return [line["learning_rate"] for line in trainer.state.log_history[:6]]

    assert launch(rates, transformers.Trainer).value == launch(rates, Trainer).value
    changed = "lr_scheduler_type was linear, now cosine; warmup_steps was 0, now 4"
    assert changed in capsys.readouterr().out


def test_a_training_step_of_the_users_own_runs_where_a_step_is_one_pass(capsys):
    class OwnStep(Trainer):
        def training_step(self, model, inputs, _):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    def work():
        job = Job("classes")
        trainer = build(job, OwnStep, per_device_train_batch_size=cases.GLOBAL_BATCH)
        trainer.train()
        return cases.flat_weights(trainer.model)

    assert_weights(launch(work).value, cases.plain_pytorch(Job("classes"))["weights"])
    assert capsys.readouterr().out.count("can run only on one worker") == 1


@pytest.mark.parametrize("calls", [0, 2])
def test_a_training_step_that_goes_round_the_weighting_is_refused(calls):
    class OwnStep(Trainer):
        def training_step(self, *arguments):
            return sum(
                (Trainer.training_step(self, *arguments) for _ in range(calls)), torch.ones(())
            )

    with pytest.raises(InputError, match="training_step exactly once"):
        launch(lambda: build(Job(), OwnStep).train())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"accelerator_config": {"split_batches": True}}, "Remove split_batches"),
        ({"dataloader_drop_last": True, "accumulation": 6}, "11 rows don't fill one step of 12"),
    ],
)
def test_a_batch_that_cannot_be_taken_from_the_arguments_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        launch(lambda: stock_fit(**changes))


def test_arguments_that_were_made_before_the_launch_count_the_workers():
    arguments = transformers.TrainingArguments("out", 2, max_steps=1, save_strategy="no")

    def work():
        trainer = Trainer(Job().model(), arguments, cases.collate, Job().train_rows)
        return trainer.train().global_step, trainer.global_batch_size

    assert launch(work, workers=2).value == (1, 4)
