"""Kill a run's driver or one of its workers at random moments, and check that nothing is lost.

    python -m scripts.soak --kills 50

It first trains a tiny model with dropout, uninterrupted. It then repeats that run in new folders,
sending SIGKILL at seeded random moments and resuming after each kill. The kills come during
start-up, between steps, while a checkpoint is half written and while the model is exported. Every
finished run must have the same weights, byte for byte, and the same metrics as the first.
"""

import argparse
import contextlib
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support.runs import Run, flags, start
from tests.support.tiny import Tiny

MOMENTS = {"start-up": 2, "step": 4, "save": 4, "export": 1}


def half_written(run):
    """Whether a checkpoint newer than the last complete one is partly written."""
    begun = (int(p.name.removeprefix("step-")) for p in run.folder.glob("checkpoints/step-*"))
    return max(begun, default=0) > max(run.saved_steps, default=0)


def wait_for_moment(moment, run, driver, generator):
    """Wait until the run reaches `moment`. Return False if it ends before that."""
    launches = len(run.record["layouts"]) if (run.folder / "run.json").exists() else 0
    began, delay, steps = time.monotonic(), generator.uniform(0, 8), generator.randint(1, 9)
    target = max(run.saved_steps, default=0) + steps

    def training():
        return (run.folder / "run.json").exists() and len(run.record["layouts"]) > launches

    reached = {
        "start-up": lambda: time.monotonic() - began > delay,
        "step": lambda: training() and len(run.steps) >= target,
        "save": lambda: training() and len(run.steps) >= target and half_written(run),
        "export": lambda: training() and run.record["final_step"] is not None,
    }[moment]
    while driver.poll() is None:
        if reached():
            return True
        time.sleep(0.002)
    return False


def kill_once(options, moment, generator):
    """Start or resume the run, and kill its driver or one of its workers at `moment`.

    Return which was killed and whether a checkpoint was left half written, or None if the run
    finished first.
    """
    run = Run(options["output_dir"])
    saved_before = max(run.saved_steps, default=0)
    with start("train", *flags(options), stdout=subprocess.DEVNULL) as driver:
        victim = None
        if wait_for_moment(moment, run, driver, generator):
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [psutil.Process(driver.pid)]
                family += family[0].children(recursive=True)
                victim = generator.choice(family)
                victim.kill()
                assert not psutil.wait_procs(family[1:], timeout=60)[1], "a worker is still running"
        errors = driver.communicate(timeout=120)[1]
    assert max(run.saved_steps, default=0) >= saved_before, "a checkpoint was lost"
    if victim is None or driver.returncode == 0:
        assert driver.returncode == 0, errors
        return None
    assert "Traceback" not in errors, errors
    return ("driver" if victim.pid == driver.pid else "worker"), half_written(run)


def soak(folder, kills, seed, steps=120, moments=None):
    """Kill and resume runs `kills` times. Return a count of each kind of kill."""
    generator, tally = random.Random(seed), Counter()
    options = Tiny(folder).recipe("classification", dropout=0.3)
    options |= {"optimizer": "adamw", "learning_rate": 1e-3, "max_steps": steps, "workers": 2}
    options |= {"save_steps": 2, "keep_checkpoints": 1, "eval_fraction": 0.2}

    def finish(name):
        with start("train", *flags(options | {"output_dir": folder / name})) as driver:
            errors = driver.communicate()[1]
        assert driver.returncode == 0, errors
        run = Run(folder / name)
        return run.model_bytes, [line | {"seconds": 0} for line in run.lines]

    expected = finish("unbroken")
    made = finished = 0
    while made < kills:
        drawn = generator.choices(list(MOMENTS), list(MOMENTS.values()))[0]
        moment = moments[made] if moments else drawn
        name = f"run-{finished}"
        if killed := kill_once(options | {"output_dir": folder / name}, moment, generator):
            made += 1
            tally.update([killed[0], f"at {moment}", *["left half a checkpoint"] * killed[1]])
        if not killed or made == kills:
            assert finish(name) == expected, f"{name} differs from the uninterrupted run"
            finished += 1
    return tally + Counter({"runs finished with the same bytes": finished})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for what, count in sorted(soak(Path(temporary), arguments.kills, arguments.seed).items()):
            print(f"{count:4} {what}")
