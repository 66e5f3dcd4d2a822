import inspect
import socket
import threading
import warnings

import pytest

from isotrain.config.layout import Placement
from isotrain.errors import InputError
from isotrain.workers.launchers import open_launcher
from isotrain.workers.ray import internals


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "http://127.0.0.1:8265", "localhost"])
def test_an_address_of_another_kind_is_refused_with_the_remedy(address):
    with pytest.raises(InputError, match=r"HOST:PORT.*ray job submit"):
        open_launcher(Placement(address=address)).__enter__()


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Can't join a Ray cluster at {address}"):
            open_launcher(Placement(address=address, cluster_timeout=2)).__enter__()


def test_ray_still_reads_the_private_names_that_are_overridden():
    from ray._private import auto_init_hook, node, services, worker
    from ray.data._internal.execution.streaming_executor import StreamingExecutor

    source = "".join(map(inspect.getsource, [auto_init_hook, node, services, worker]))
    for use in [
        "if not ray_constants.ENABLE_RAY_CLUSTER:",
        "if ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV:",
        "ray_constants.NUM_REDIS_GET_RETRIES",
        "if enable_auto_connect and",
        "functools.partial(print_to_stdstream,",
        "ray._private.utils.set_sigterm_handler(",
    ]:
        assert use in source
    assert issubclass(StreamingExecutor, threading.Thread)
    assert "force" in inspect.signature(StreamingExecutor.shutdown).parameters

    def current():
        return [getattr(module, name) for module, name, _ in internals.OVERRIDES]

    before = current()
    with internals.driver_settings():
        assert current() == [value for _, _, value in internals.OVERRIDES]
    assert current() == before


def test_only_the_added_warning_filter_is_removed_afterwards():
    from isotrain.workers.ray.data import idle_warning_ignored

    before = list(warnings.filters)
    with warnings.catch_warnings(record=True) as shown:
        with idle_warning_ignored():
            warnings.warn("The minimum number of actors for MapBatches(_ItemActor)", stacklevel=1)
            warnings.filterwarnings("ignore", "the user's own")
        assert shown == []
        assert warnings.filters[0][1].pattern == "the user's own"
        assert warnings.filters[1:] == before
