"""The adapters inside a `TorchTrainer` that the user starts, with no `isotrain.launch`."""

import pytest
import torch

import isotrain
from tests.integrations import cases, test_accelerate, test_lightning, test_transformers
from tests.integrations.cases import Job, assert_same, plain_pytorch

pytestmark = pytest.mark.slow


def with_tensors(rows):
    return cases.collate([{k: torch.tensor(v) for k, v in row.items()} for row in rows])


def every_adapter(config):
    import ray.train
    from ray.train.torch.config import _set_torch_distributed_env_vars

    _set_torch_distributed_env_vars()  # As the backend does that LoopbackConfig replaces.
    worker = isotrain.current_worker()
    outcomes = {"accelerate": test_accelerate.fit(Job())}

    trainer = test_transformers.build(Job(), save_strategy="epoch")
    trainer.train_dataset, trainer.data_collator = ray.train.get_dataset_shard("rows"), with_tensors
    trainer.train()
    outcomes["transformers"] = {
        "losses": [log["loss"] for log in trainer.state.log_history if "loss" in log],
        "weights": cases.flat_weights(trainer.model),
        "eval_loss": trainer.evaluate(config["eval"])["eval_loss"],
    }

    outcomes["lightning"] = test_lightning.fit(Job(), "fsdp", saves=True)
    if worker.rank == 0:
        torch.save(outcomes, config["outcomes"])


def test_each_matches_plain_pytorch_and_trainer_reads_ray_datasets(tmp_path):
    def dataset(rows):
        plain = [{name: value.tolist() for name, value in row.items()} for row in rows]
        return ray.data.from_items(plain, override_num_blocks=2)

    with isotrain.connect_ray(workers=3):
        import ray.data
        from ray.train import DataConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        from tests.user_loop.own_trainer import LoopbackConfig

        result = TorchTrainer(
            every_adapter,
            train_loop_config={"outcomes": tmp_path / "outcomes", "eval": dataset(Job().eval_rows)},
            torch_config=LoopbackConfig(folder=str(tmp_path)),
            scaling_config=ScalingConfig(num_workers=2),
            datasets={"rows": dataset(Job().train_rows)},
            dataset_config=DataConfig(datasets_to_split=[]),
            run_config=RunConfig(storage_path=str(tmp_path / "results")),
        ).fit()

    outcomes = torch.load(tmp_path / "outcomes")
    assert list(outcomes) == ["accelerate", "transformers", "lightning"]
    for outcome in outcomes.values():
        assert_same(outcome, plain_pytorch(Job()))
    assert result.metrics.items() >= {"epoch": 1, "step": 6}.items()
    assert (tmp_path / result.checkpoint.path / "checkpoint.ckpt").exists()
