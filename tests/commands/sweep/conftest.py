import pytest

import isotrain


@pytest.fixture
def recipe(tiny, tmp_path):
    """Eight steps, with an evaluation after every second one."""
    return tiny.recipe("classification", dropout=0.1) | {
        "eval_data": tiny.data("classification", 12, seed=1),
        "learning_rate": None,
        "max_steps": 8,
        "eval_steps": 2,
        "output_dir": tmp_path / "sweep",
    }


@pytest.fixture
def sweep(recipe):
    """`sweep([0.1, 0.2])` tries learning rates, and `sweep({...})` anything else."""

    def run(tried, **changes):
        grid = tried if isinstance(tried, dict) else {"learning_rate": tried}
        return isotrain.sweep(try_=grid, **recipe | dict.fromkeys(grid) | changes)

    return run
