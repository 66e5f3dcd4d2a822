"""A user's own `TorchTrainer`, which fails once and is restarted by Ray Train."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path

import ray.data
import ray.train
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

import isotrain
from tests.user_loop import programs


class MeetInAFile(Backend):
    """Ray's own backend opens torch's TCP store, which listens on every interface."""

    def on_start(self, group, config):
        file, size = f"file://{config.folder}/store-{uuid.uuid4().hex}", len(group)

        def join(rank):
            dist.init_process_group("gloo", init_method=file, rank=rank, world_size=size)

        ray.get([group.execute_single_async(rank, join, rank) for rank in range(size)])


@dataclass
class LoopbackConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self):
        return MeetInAFile


def work(config):
    folder, worker = Path(config["folder"]), isotrain.current_worker()
    if worker.latest_checkpoint() is None:
        programs.count_epochs(1)
        ray.train.get_all_reported_checkpoints()
        raise ValueError("to be retried")
    (folder / "value.json").write_text(json.dumps(programs.count_epochs(2)))
    try:
        worker.dataset("split")
    except isotrain.InputError as error:
        (folder / "refusal.json").write_text(json.dumps(str(error)))


def main():
    folder = Path.cwd()
    with isotrain.connect_ray(workers=2):
        rows = ray.data.from_items(programs.ROWS, override_num_blocks=3).map(lambda row: row)
        result = TorchTrainer(
            work,
            train_loop_config={"folder": str(folder)},
            torch_config=LoopbackConfig(folder=str(folder)),
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            datasets={"train": rows, "split": rows},
            dataset_config=ray.train.DataConfig(datasets_to_split=["split"]),
            run_config=ray.train.RunConfig(
                storage_path=str(folder / "storage"),
                failure_config=ray.train.FailureConfig(max_failures=1),
            ),
        ).fit()
    saved = Path(result.checkpoint.path).glob("*/epoch")
    files = {path.parent.name: path.read_text() for path in saved}
    (folder / "trainer.json").write_text(json.dumps({"metrics": result.metrics, "files": files}))
