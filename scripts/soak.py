"""Break a run at random moments, resume it on another layout each time, and check its bytes.

    unshare --map-root-user --mount python -m scripts.soak --faults 300

It first trains a tiny model with dropout and --exact, uninterrupted. It then repeats that run in
new folders, with faults at seeded random moments: during start-up, between steps, while a
checkpoint is half written and while the model is exported. Whenever the command ends, it is run
again with another number of workers, strategy and launcher. Every finished run must have the same
weights, byte for byte, and the same metrics as the first.

The runs are on a small tmpfs, so that their disk can really be filled. `unshare` lets any user of
Linux mount one.
"""

import argparse
import contextlib
import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support.network import loopback_torchrun, process_tree
from tests.support.runs import PROGRAM, Run, flags, wait_until
from tests.support.tiny import Tiny

FAULTS = {"kill a worker": 8, "kill the driver": 2, "freeze": 4, "terminate": 2, "fill the disk": 3}
MOMENTS = {"start-up": 1, "step": 5, "save": 5, "export": 2}
LAUNCHERS = {"local": 7, "torchrun": 2, "ray": 1}
NEED_WORKERS = ("kill a worker", "freeze")
NO_SPACE = "No space left on device"


def draw(generator, weights):
    return generator.choices(list(weights), list(weights.values()))[0]


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Launch:
    """One start of the command. With --max-failures or under torchrun, it outlives some faults."""

    def __init__(self, options, launcher, scratch):
        self.run, self.launcher = Run(options["output_dir"]), launcher
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._starts, self._family = self.starts(), set()
        self._saved = max(self.run.saved_steps, default=0)
        command, variables = PROGRAM, {}
        if launcher == "torchrun":
            command, variables = loopback_torchrun(options["workers"], self._scratch)
            command += [f"--max-restarts={options['max_failures']}", "--shutdown-timeout=5"]
            command += ["-m", "isotrain"]
            options = options | {"max_failures": None}
        elif launcher == "ray":
            options = options | {"launcher": "ray"}
        with (self._scratch / "output").open("w") as output:
            self.process = subprocess.Popen(
                [*command, "train", *flags(options)],
                env=os.environ | variables,
                stdout=output,
                stderr=output,
            )

    def output(self):
        return (self._scratch / "output").read_text()

    def ended(self):
        return self.process.poll() is not None

    def starts(self):
        return len(self.run.record["layouts"]) if (self.run.folder / "run.json").exists() else 0

    def half_written(self):
        """Whether a checkpoint newer than the last complete one is partly written."""
        folders = self.run.folder.glob("checkpoints/step-*")
        begun = (int(folder.name.removeprefix("step-")) for folder in folders)
        return max(begun, default=0) > max(self.run.saved_steps, default=0)

    def wait_for(self, moment, generator):
        """Wait for `moment`, on workers that have met no fault. False if the command ends first."""
        run, deadline = self.run, time.monotonic() + generator.uniform(0.5, 6)
        target = max(run.saved_steps, default=0) + generator.randint(1, 7)
        stepped = lambda: self.starts() > self._starts and len(run.steps) >= target  # noqa: E731
        reached = {
            "start-up": lambda: time.monotonic() > deadline or self.starts() > self._starts,
            "step": stepped,
            "save": lambda: stepped() and self.half_written(),
            "export": lambda: self.starts() > self._starts and run.record["final_step"],
        }[moment]
        self._wait(reached)
        self._starts = self.starts()
        return not self.ended()

    def inject(self, fault, generator):
        """Returns False if the fault came too late to have any effect."""
        with contextlib.suppress(psutil.NoSuchProcess):
            family = process_tree(self.process.pid)
            self._family.update(family)
            if fault == "fill the disk":
                return self._fill_the_disk()
            if fault == "terminate":
                # As a scheduler does it. Ray's own processes would end at once.
                for process in (family[:1] if self.launcher == "ray" else family) * 3:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.terminate()
                    time.sleep(0.005)
            elif fault == "kill the driver":  # torchrun's workers would go on without it.
                for process in family if self.launcher == "torchrun" else family[:1]:
                    process.kill()
            elif not (workers := self._workers(family)):
                return False
            elif fault == "freeze":
                return self._freeze(generator.choice(workers), alone=len(workers) == 1)
            else:
                generator.choice(workers).kill()
                return True
            self._wait(self.ended)
            return self.process.returncode != 0
        return False

    def finish(self):
        """Wait for the end, check that nothing is lost or left, and say if the run is finished."""
        self._wait(self.ended)
        alive = psutil.wait_procs(self._family, timeout=60)[1]
        assert not [p for p in alive if p.status() != psutil.STATUS_ZOMBIE], "a process is left"
        assert max(self.run.saved_steps, default=0) >= self._saved, "a checkpoint was lost"
        assert "damaged" not in self.output().replace("damaged: it has no", ""), self.output()
        # torchrun reports any exit with a traceback of its own.
        assert self.launcher == "torchrun" or "Traceback" not in self.output(), self.output()
        return self.process.returncode == 0

    def _workers(self, family):
        if self.launcher == "ray":
            return [p for p in family if "RayTrainWorker" in "".join(p.cmdline()[:1])]
        children = family[0].children()
        return (
            children if self.launcher == "torchrun" else [w for c in children for w in c.children()]
        )

    def _freeze(self, worker, alone):
        if alone and self.launcher == "torchrun":
            return False  # No other process of isotrain's would be left to notice.
        worker.suspend()
        named = lambda: f"(process {worker.pid} on " in self.output()  # noqa: E731
        self._wait(named)
        assert named() or self.process.returncode == 0, self.output()
        return named()

    def _fill_the_disk(self):
        ballast, before = self.run.folder.parent / "ballast", self.output().count(NO_SPACE)
        with ballast.open("wb", buffering=0) as file:

            def noticed():
                with contextlib.suppress(OSError):  # Take what pruning frees, too.
                    while file.write(bytes(1 << 20)):
                        pass
                return self.output().count(NO_SPACE) > before

            self._wait(noticed)
        ballast.unlink()
        refused = self.output().count(NO_SPACE) > before
        assert refused or self.process.returncode == 0, self.output()
        return refused

    def _wait(self, condition):
        try:
            wait_until(lambda: self.ended() or condition(), seconds=600)
        except AssertionError:
            raise AssertionError(f"The run hangs:\n{self.output()}") from None


def soak(folder, faults, seed, steps=100, script=(), say=lambda line: None):
    """Return counts of what happened.

    `script` fixes the first (launcher, fault, moment)s. One that comes too late is tried again.
    """
    generator, tally, script = random.Random(seed), Counter(), list(script)
    recipe = Tiny(folder).recipe("causal-lm", dropout=0.3)
    recipe |= {"optimizer": "adamw", "learning_rate": 1e-3, "max_steps": steps, "exact": True}
    recipe |= {"min_micro_batches": 4, "save_steps": 2, "keep_checkpoints": 1, "eval_fraction": 0.2}

    def outcome(run):
        return run.model_bytes, [line | {"seconds": 0} for line in run.lines]

    def break_until_it_ends(launch, fixed):
        """Returns how many faults it met."""
        met = 0
        while tally["faults"] < faults:
            fault, moment = fixed or (draw(generator, FAULTS), draw(generator, MOMENTS))
            early = met or len(launch.run.steps) < steps - 20
            if moment == "start-up" and (met or fault in NEED_WORKERS):
                continue
            if moment == "export" and not fixed and (early or fault in NEED_WORKERS):
                continue
            if not launch.wait_for(moment, generator):
                break
            if launch.inject(fault, generator):
                met += 1
                tally.update(["faults", f"fault: {fault}", f"moment: {moment}"])
                tally[f"launcher: {launch.launcher}"] += 1
                say(f"{tally['faults']}: {fault}, at {moment}, under {launch.launcher}")
            if fixed:
                break
        return met

    with small_disk(folder / "disk") as disk:
        unbroken = Launch(recipe | {"output_dir": disk / "unbroken"}, "local", folder)
        assert unbroken.finish(), unbroken.output()
        finished = True
        while tally["faults"] < faults or not finished:
            launcher, *fixed = script[0] if script else [draw(generator, LAUNCHERS)]
            layout = {
                "workers": generator.randint(1 + bool(fixed), 3),
                "strategy": generator.choice(["ddp", "fsdp"]),
                "max_failures": 0
                if fixed
                else generator.randint(0, 5 if launcher == "local" else 2),
                "stall_timeout": 4,
                "output_dir": disk / f"run-{tally['runs finished with the same bytes']}",
            }
            launch = Launch(recipe | layout, launcher, folder)
            tally.update(["starts of the command", f"starts with {layout['strategy']}"])
            met = break_until_it_ends(launch, fixed)
            if fixed and met:
                script.pop(0)
            if finished := launch.finish():
                assert outcome(launch.run) == outcome(unbroken.run), f"{launch.run.folder} differs"
                tally["runs finished with the same bytes"] += 1
                if script and not met:
                    tally["runs that ended before their fault"] += 1
            elif not met:
                # On a busy machine, the short time-out may pass without any fault.
                assert "raise --stall-timeout" in launch.output(), launch.output()
                tally["stalls that were not injected"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        counts = soak(Path(temporary), arguments.faults, arguments.seed, say=print)
    for what, count in sorted(counts.items()):
        print(f"{count:4} {what}")
