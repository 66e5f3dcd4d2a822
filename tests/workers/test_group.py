import threading

import pytest

from isotrain.workers import group


def test_results_reach_every_worker(pool):
    def work(worker):
        return group.gather((group.on_every_worker(group.rank), group.on_first_worker(group.rank)))

    assert pool.run(2, work) == [([0, 1], 0)] * 2


@pytest.mark.parametrize(("run", "failing"), [("on_first_worker", 0), ("on_every_worker", 1)])
@pytest.mark.parametrize(("picklable", "shared"), [(True, "KeyError"), (False, "WorkerError")])
def test_one_workers_exception_is_raised_on_all(pool, run, failing, picklable, shared):
    def work(worker):
        def action():
            if worker.rank == failing:
                raise KeyError("absent" if picklable else threading.Lock())

        with pytest.raises(Exception, match=r"absent|lock") as raised:
            getattr(group, run)(action)
        return group.gather(type(raised.value).__name__)

    names = pool.run(2, work)
    assert (names[failing], names[1 - failing]) == ("KeyError", shared)
