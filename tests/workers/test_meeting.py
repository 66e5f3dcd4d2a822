from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from isotrain.errors import RunError
from isotrain.workers.meeting import fresh_store


def meet(store, size):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: fresh_store(store, rank, size, 120), range(size)))


def test_each_start_on_one_store_shares_keys_that_no_earlier_start_has():
    store = HashStore()
    for size in (3, 3, 2, 4):
        views = meet(store, size)
        assert not any(view.check(["address"]) for view in views)
        views[-1].set("address", str(size))
        assert [view.get("address").decode() for view in views] == [str(size)] * size


@pytest.mark.parametrize(("rank", "absent"), [(0, 1), (1, 0)])
def test_a_worker_that_met_the_others_only_in_an_earlier_start_is_named(rank, absent):
    store = HashStore()
    meet(store, 2)
    with pytest.raises(RunError, match=f"Worker {absent} did not start within 0.1 s"):
        fresh_store(store, rank, 2, 0.1)
    first, second = meet(store, 2)
    first.set("key", "value")
    assert second.check(["key"])
