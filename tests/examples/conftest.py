import importlib
import sys
from pathlib import Path

import cloudpickle
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def smoke_test(pooled_workers, tmp_path, monkeypatch):
    """`smoke_test(name, *flags)`: what an example's `main` returns, on workers that are running."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, "--smoke-test", *map(str, flags)])
        example = importlib.import_module(name)
        cloudpickle.register_pickle_by_value(example)  # As a script's own functions are.
        try:
            return example.main()
        finally:
            cloudpickle.unregister_pickle_by_value(example)

    return run
