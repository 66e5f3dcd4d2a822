"""Check the promise for one recipe."""

import pytest
import transformers

import isotrain
from tests.support import plain_loops, reference
from tests.support.runs import (
    Run,
    assert_same_run,
    before_the_job,
    killed_once_at,
    largest_difference,
    rewind,
)


def assert_matches_a_plain_loop(options, auto_class, loss_of, steps=6):
    """`loss_of(model, tokenizer, rows, epoch)` is the loss of all the rows. Returns the run."""
    rows = reference.read_rows(options["train_data"])
    whole = {"global_batch_size": len(rows), "max_steps": steps, "lr_scheduler": "constant"}
    run = Run(options["output_dir"], isotrain.train(**options | whole))
    model, initial, trained = map(auto_class.from_pretrained, [options["model"]] * 2 + [run.model])
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    losses = plain_loops.train(
        model, lambda m, epoch: loss_of(m, tokenizer, rows, epoch), steps, options["learning_rate"]
    )
    assert run.column("loss") == pytest.approx(losses, abs=1e-4)
    assert largest_difference(trained.state_dict(), initial.state_dict()) > 1e-3
    assert largest_difference(trained.state_dict(), model.state_dict()) <= 1e-5
    return run


def assert_one_model_through_a_kill(options, folder, monkeypatch):
    """Train alone. Then train on 2 workers, of which one is killed, and finish that run on 3.

    `options` has dropout on and no layout. The test is slow, and uses the `pooled_workers` fixture.
    Returns both runs.
    """
    options = options | {"max_steps": 9, "save_steps": 2, "keep_checkpoints": 9}
    alone, broken = Run(folder / "alone"), Run(folder / "broken")
    isotrain.train(**options, output_dir=alone)

    marker = folder / "killed"
    with monkeypatch.context() as patch:
        before_the_job(patch, killed_once_at(6, marker))
        isotrain.train(**options, output_dir=broken, workers=2, max_failures=1)
    assert marker.exists()
    assert_same_run(broken, alone)

    isotrain.train(**options, output_dir=rewind(broken, 4), workers=3)
    assert [use["workers"] for use in broken.record["layouts"]] == [2, 2, 3]
    assert broken.record["layouts"][1]["first_step"] > 1
    assert_same_run(broken, alone)
    return alone, broken
