import contextlib

import pytest
import torch
from accelerate import Accelerator
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, WeightedRandomSampler

from isotrain import InputError, IsotrainError
from isotrain.integrations.accelerate import Steps, evaluate
from tests.integrations import cases
from tests.integrations.cases import Job, assert_same, launch, plain_pytorch


def fit(job, save_at=None, resume=False, global_batch_size=cases.GLOBAL_BATCH, loaders=0):
    accelerator, model, losses = Accelerator(), job.model(), []
    loader = job.train_loader(num_workers=loaders)
    steps = Steps(accelerator, loader, global_batch_size=global_batch_size)
    model, optimizer, schedule = accelerator.prepare(model, *cases.optimizer_and_schedule(model))
    if resume:
        accelerator.load_state("state")
    for _ in range(steps.epochs_done, cases.EPOCHS):
        for step in steps:
            for batch in step:
                step.backward(model(**batch).loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            losses.append(step.loss)
            if step.number == save_at:
                accelerator.save_state("state", safe_serialization=False)

    def measure(batch):
        output = model(**batch)
        return {"eval_loss": output.loss, "logits": output.logits, "labels": batch["labels"]}

    scores = evaluate(accelerator, job.eval_loader(), measure)
    assert model.training
    return scores | {"losses": losses, "weights": cases.flat_weights(model)}


@pytest.mark.parametrize("workers", [1, 2, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ["lm", "classifier"])
def test_it_matches_plain_pytorch_and_evaluates_each_row_once(kind, workers):
    job = Job(kind)
    outcome, expected = launch(fit, job, workers=workers).value, plain_pytorch(job)
    assert_same(outcome, expected)
    assert torch.equal(outcome["labels"], cases.collate(list(job.eval_rows))["labels"])
    if kind == "classifier":
        torch.testing.assert_close(outcome["logits"], expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("save_at", [3, 4])
def test_dropout_and_resuming_do_not_depend_on_the_workers(save_at):
    job = Job(noisy=True)
    alone = launch(fit, job).value
    assert_same(launch(fit, job, save_at, workers=2).value, alone)
    for workers in (1, 2):
        resumed = launch(fit, job, None, True, workers=workers).value
        assert_same(resumed, alone, cases.STEPS - save_at)
    with pytest.raises(InputError, match="global_batch_size was 5, now 4"):
        launch(fit, job, None, True, 4)


@pytest.mark.full
def test_loader_processes_draw_the_same_numbers():
    job = Job(noisy=True)
    assert_same(launch(lambda: fit(job, loaders=2), workers=2).value, launch(fit, job).value)


def run_epochs(loader, epochs=1, body=None, accelerator_options=None, **options):
    """The batches of each epoch on this worker, and a draw made with each."""
    accelerator = Accelerator(**accelerator_options or {})
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    steps, seen = Steps(accelerator, loader, **{"global_batch_size": 4} | options), []
    for _ in range(epochs):
        seen.append([])
        for step in steps:
            for batch in step:
                seen[-1].append((batch, torch.rand(()).item()))
                (body or step.backward)(model(torch.ones(1)).sum())
    return seen


def test_each_epoch_uses_every_row_once_in_a_new_order_with_new_draws():
    epochs = launch(run_epochs, DataLoader(range(13), 3, shuffle=True), 2).value
    orders = [torch.cat([batch for batch, _ in epoch]).tolist() for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(13))
    assert orders[0] != orders[1]
    draws = [draw for epoch in epochs for _, draw in epoch]
    assert len(set(draws)) == len(draws) == 14


def test_count_targets_weights_each_batch():
    def gradient():
        accelerator = Accelerator()
        model = accelerator.prepare(torch.nn.Linear(1, 1, bias=False))
        loader = DataLoader(torch.tensor([[1.0], [2.0], [5.0]]), 1)
        for step in Steps(accelerator, loader, global_batch_size=3, count_targets=torch.sum):
            for batch in step:
                step.backward(model(batch).sum())
        return next(model.parameters()).grad.item()

    assert launch(gradient, workers=2).value == pytest.approx((1 + 4 + 25) / 8)


def test_gradients_are_shared_once_a_step():
    def count_reductions():
        accelerator, calls = Accelerator(), []
        model = accelerator.prepare(torch.nn.Linear(1, 1))

        def hook(state, bucket):
            calls.append(bucket.index())
            return allreduce_hook(state, bucket)

        model.register_comm_hook(None, hook)
        for step in Steps(accelerator, DataLoader(torch.ones(12, 1), 1), global_batch_size=6):
            for batch in step:
                step.backward(model(batch).sum())
        return len(calls)

    assert launch(count_reductions, workers=2).value == 2


def test_an_unrelated_ddp_model_in_the_loop_still_synchronises():
    def work():
        accelerator, gradients = Accelerator(), []
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        other = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        for step in Steps(accelerator, DataLoader(torch.ones(6, 1), 1), global_batch_size=6):
            for batch in step:
                step.backward(model(batch).sum())
                other(batch * (1 + accelerator.process_index)).sum().backward()
                gradients.append(other.module.weight.grad.item())
                other.zero_grad()
        return gradients

    assert launch(work, workers=2).value == [1.5] * 3


def test_evaluation_bypasses_only_the_accelerators_own_wrapper():
    def work():
        accelerator = Accelerator()
        model = accelerator.prepare(torch.nn.BatchNorm1d(1))
        other = DistributedDataParallel(torch.nn.BatchNorm1d(1)).eval()
        for wrapper in (model, other):
            wrapper.module.running_mean.fill_(accelerator.process_index)

        def measure(batch):
            model(batch), other(batch)
            return {"own": model.module.running_mean, "other": other.module.running_mean}

        means = evaluate(accelerator, DataLoader(torch.ones(2, 1), 1), measure)
        return {name: mean.tolist() for name, mean in means.items()}

    assert launch(work, workers=2).value == {"own": [0, 1], "other": [0, 0]}


@pytest.mark.parametrize("how", ["break", "raise", "keep the iterator", "raise in evaluate"])
def test_leaving_a_loop_early_leaves_nothing_patched(how):
    def work():
        accelerator, forward = Accelerator(), DistributedDataParallel.forward
        model, kept = accelerator.prepare(torch.nn.Linear(1, 1)), []
        loader = DataLoader(torch.ones(6, 1), 1)
        with contextlib.suppress(KeyError):
            if how == "raise in evaluate":
                evaluate(accelerator, loader, lambda batch: {}["absent"])
            for step in Steps(accelerator, loader, global_batch_size=6):
                if how == "keep the iterator":
                    kept.append(iter(step))
                for _ in kept[0] if kept else step:
                    assert DistributedDataParallel.forward is forward
                    assert not model.require_backward_grad_sync
                    if how == "raise":
                        raise KeyError
                    break
                break
        assert DistributedDataParallel.forward is forward
        assert accelerator.sync_gradients
        model(torch.tensor([1.0 + accelerator.process_index])).sum().backward()
        return model.module.weight.grad.item()

    assert launch(work, workers=2).value == 1.5


def test_a_worker_with_nothing_to_evaluate_stays_in_step():
    def work():
        accelerator, job = Accelerator(), Job("classifier")
        model, losses = accelerator.prepare(job.model()), []
        one_row = DataLoader([job.eval_rows[0]], collate_fn=cases.collate)
        for step in Steps(accelerator, job.train_loader(), global_batch_size=cases.GLOBAL_BATCH):
            for batch in step:
                step.backward(model(**batch).loss)
            losses.append(evaluate(accelerator, one_row, lambda b: {"a": model(**b).loss})["a"])
        return losses

    assert launch(work, workers=2).value == pytest.approx(launch(work).value)


def test_a_dataset_that_raises_stop_iteration_does_not_shorten_an_evaluation():
    class Broken(list):
        def __getitem__(self, row):
            return next(iter(range(3 - row)))

    def work():
        accelerator = Accelerator()
        accelerator.prepare(torch.nn.Linear(1, 1))
        evaluate(accelerator, DataLoader(Broken(range(5))), lambda batch: {"rows": batch})

    with pytest.raises(IsotrainError, match="Reading row 3 of eval_data"):
        launch(work)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


PLAIN = DataLoader(range(5), 2)


@pytest.mark.parametrize(
    ("loader", "options", "reason"),
    [
        (DataLoader(range(5), 2, drop_last=True), {}, "drop_last"),
        (DataLoader(range(5), sampler=WeightedRandomSampler([1] * 5, 5)), {}, "sampler of its own"),
        (DataLoader(range(5), batch_sampler=[[0, 1]]), {}, "sampler of its own"),
        (DataLoader(Stream()), {}, "is a stream"),
        (DataLoader([]), {}, "no rows"),
        ([1, 2], {}, "not a list"),
        (PLAIN, {"global_batch_size": 0}, "global_batch_size can't be 0"),
        (PLAIN, {"count_targets": lambda batch: batch}, "count_targets returned"),
        (PLAIN, {"count_targets": lambda batch: 0}, "No row of the training data has a target"),
        (PLAIN, {"body": torch.Tensor.backward}, r"Call step\.backward"),
        (PLAIN, {"accelerator_options": {"gradient_accumulation_steps": 2}}, "accumulation"),
    ],
)
def test_what_can_not_be_honoured_is_refused(loader, options, reason):
    with pytest.raises(InputError, match=reason):
        launch(lambda: run_epochs(loader, **options))


def test_a_prepared_loader_and_an_unprepared_model_are_refused():
    with pytest.raises(InputError, match="Leave it out of prepare"):
        launch(lambda: run_epochs(Accelerator().prepare(PLAIN)))
    with pytest.raises(InputError, match="No model has been prepared"):
        launch(lambda: list(Steps(Accelerator(), PLAIN, global_batch_size=2)))


def test_an_accelerator_that_is_silently_alone_is_refused():
    def forget_cpu():
        import os

        del os.environ["ACCELERATE_USE_CPU"], os.environ["LOCAL_RANK"]
        with pytest.raises(InputError) as refusal:
            Steps(Accelerator(), PLAIN, global_batch_size=2)
        return str(refusal.value)

    assert "one of 2 workers" in launch(forget_cpu, workers=2).value


def test_idle_workers_and_sync_batch_norm_are_named_before_the_first_step(capsys):
    def start():
        accelerator = Accelerator()
        model = torch.nn.Linear(1, 1)
        accelerator.prepare(model)
        model.norm = torch.nn.SyncBatchNorm(1)  # On a CPU, DDP would refuse to wrap it.
        next(iter(Steps(accelerator, PLAIN, global_batch_size=2)))

    launch(start, workers=2)
    printed = capsys.readouterr().out
    assert "Only 1 of 2 workers have work" in printed
    assert "norm is a SyncBatchNorm layer" in printed
