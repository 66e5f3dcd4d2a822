"""Run by every process that torchrun starts. Each writes what it saw to <rank>.json."""

import json
import os
from pathlib import Path

from isotrain.config.layout import Placement
from isotrain.errors import InputError, IsotrainError
from isotrain.workers.base import Supervision
from isotrain.workers.launchers import open_launcher
from tests.workers import jobs


def outcome(action):
    try:
        return action()
    except (IsotrainError, KeyError) as error:
        return f"{type(error).__name__}: {error}"


def bad_items():
    yield 1
    raise InputError("unreadable")


def main():
    here, seen = Path(), {}
    with open_launcher(Placement(device="cpu", threads_per_worker=2)) as launcher:
        events = []
        seen["leads"] = launcher.leads
        seen["run"] = launcher.run(jobs.describe, Supervision(here, events.append))
        seen["events"] = len(events)
        seen["leader"] = launcher.on_leader(lambda: os.environ["RANK"])
        seen["leader raises"] = outcome(lambda: launcher.on_leader(lambda: {}["absent"]))
        seen["all raise"] = outcome(lambda: launcher.run(jobs.refuse, Supervision(here)))

    with open_launcher(Placement(device="cpu", workers=2)) as launcher:

        def squares(items):
            return launcher.map(jobs.load_squarer, items, here)

        results = list(squares(range(11) if launcher.leads else bad_items()))
        seen["map"] = [square for square, _ in results], len({load for _, load in results})
        seen["map raises"] = outcome(lambda: list(squares([1, -1, 2])))
        seen["items raise"] = outcome(lambda: list(squares(bad_items())))
        unfinished = squares(range(1, 99))
        outcome(lambda: next(unfinished))
        seen["after an unfinished map"] = launcher.on_leader(lambda: "in step")
        seen["one raises"] = outcome(
            lambda: launcher.run(jobs.last_worker_raises, Supervision(here))
        )
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
