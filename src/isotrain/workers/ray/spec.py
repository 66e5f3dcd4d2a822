"""What the driver asks Ray for: each worker's resources, and one attempt at a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class WorkerShape:
    device_type: str
    cpus: int
    """The CPUs reserved from Ray, which may be fewer than the threads that torch uses."""
    threads: int

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, **({"GPU": 1} if self.device_type == "cuda" else {})}


@dataclass(frozen=True)
class AttemptSpec:
    workers: int
    shape: WorkerShape
    storage: Path
    """The folder for Ray Train's records, on the driver's node. No other node needs to see it."""
    environment: dict[str, str]
    modules: Sequence[str]
    """What the job will import."""
    stall_timeout: float | None = None
