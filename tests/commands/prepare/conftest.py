import itertools

import pytest

import isotrain
from isotrain.commands.prepare import pieces
from tests.commands.prepare.cases import PIECE


@pytest.fixture
def prepare(tiny, tmp_path, pooled_workers, monkeypatch):
    """`prepare(source, workers=2)` with small pieces. It returns the output's path or URL."""
    monkeypatch.setattr(pieces, "FEWEST_CHARACTERS", PIECE)
    numbers = itertools.count()

    def run(source, **changes):
        output = tmp_path / f"corpus-{next(numbers)}"
        options = {"model": tiny.model("llama"), "output": output, "workers": 1} | changes
        run.result = isotrain.prepare(train_data=source, **options)
        return options["output"]

    return run
