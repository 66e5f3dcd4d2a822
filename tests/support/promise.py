"""Check the promise for one recipe."""

import isotrain
from tests.support.runs import Run, assert_same_run, before_the_job, killed_once_at, rewind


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
