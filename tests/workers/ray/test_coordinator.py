from pathlib import Path
from types import SimpleNamespace

from isotrain.workers.ray.coordinator import Coordinator
from isotrain.workers.ray.spec import AttemptSpec, WorkerShape


def test_each_workers_messages_reach_the_driver_in_the_order_they_were_sent(monkeypatch):
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(current_actor=None))
    monkeypatch.setattr(Coordinator, "_train", lambda *_: None)
    coordinator = Coordinator(AttemptSpec(2, WorkerShape("cpu", 1, 1), Path(), {}, []), b"job")
    coordinator.check_in(0, "a")
    coordinator.post(0, 2, "result", "last")
    coordinator.check_in(1, "b")
    coordinator.post(1, 1, "event", "only")
    assert coordinator.exchange() == [(0, "node", "a"), (1, "node", "b"), (1, "event", "only")]
    coordinator.post(0, 1, "event", "first")
    assert coordinator.exchange() == [(0, "event", "first"), (0, "result", "last")]
