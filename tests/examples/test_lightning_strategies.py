from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        ("--strategies ddp zero2", 4),
        pytest.param("--strategies fsdp --sources ray", 1, marks=pytest.mark.full),
        pytest.param("--launcher ray", 15, marks=pytest.mark.full),
    ],
)
def test_every_strategy_and_source_ends_where_one_worker_does(smoke_test, flags, runs):
    one_worker = ["--workers", 1, "--strategies", "ddp", "--sources", "dataloaders"]
    ((alone, _),) = smoke_test("lightning_strategies", *one_worker).values()
    assert alone.keys() == {"epoch", "step", "loss", "val_loss"}
    assert (alone["epoch"], alone["step"]) == (3, 64)
    outcomes = smoke_test("lightning_strategies", *flags.split())
    assert [report for report, _ in outcomes.values()] == [pytest.approx(alone, abs=1e-4)] * runs


@pytest.mark.parametrize("workers", [2, pytest.param(4, marks=pytest.mark.full)])
def test_a_deepspeed_checkpoint_holds_each_ranks_shard(smoke_test, workers):
    stages = ["zero1", "zero2", "zero3"] if workers == 4 else ["zero1", "zero3"]
    flags = "--workers", workers, "--sources", "dataloaders", "--strategies", *stages
    outcomes = smoke_test("lightning_strategies", *flags)
    for stage in stages:
        report, files = outcomes[stage, "dataloaders"]
        shards = [f"zero_pp_rank_{rank}_mp_rank_00" for rank in range(workers)]
        models = shards if stage == "zero3" else ["mp_rank_00"]
        assert {Path(file).name for file in files if file.endswith(".pt")} == {
            *(f"{shard}_optim_states.pt" for shard in shards),
            *(f"{model}_model_states.pt" for model in models),
        }
        assert report == pytest.approx(outcomes["zero1", "dataloaders"][0], abs=1e-4)
