import itertools

import pytest

import isotrain
from tests.support.runs import Run
from tests.workloads.custom import cases


@pytest.fixture
def train(tmp_path, pooled_workers):
    """Trains the tagger on 13 rows for 6 steps, with changes to that recipe."""
    numbers = itertools.count()

    def train(**changes):
        options = cases.RECIPE | {
            "model": cases.fixed_tagger,
            "train_data": cases.sequences(13),
            "collate": cases.pad,
            "loss": cases.tagging_loss,
            "output_dir": tmp_path / f"run-{next(numbers)}",
            "threads_per_worker": 1,
        }
        options |= changes
        return Run(options["output_dir"], isotrain.train(**options))

    return train
