"""A folder of the driver's, copied to each node that can't already see it."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ray
from filelock import FileLock

from isotrain.errors import RunError
from isotrain.system.scratch import cache_root
from isotrain.workers.ray.connection import on_node

_CHUNK_BYTES = 32 * 2**20

Listing = tuple[tuple[str, int, int], ...]
"""Each file's relative path, size, and modification time."""


@dataclass(frozen=True)
class ClusterFolder:
    path: Path
    listing: Listing
    origin: Path
    driver_node: str

    @classmethod
    def of(cls, folder: Path) -> Self:
        folder = folder.absolute()
        return cls(folder, _listing(folder), folder, ray.get_runtime_context().get_node_id())

    def local_path(self) -> Path:
        if self.path.is_dir() and set(self.listing) <= set(_listing(self.path)):
            return self.path
        key = hashlib.sha256(repr((self.origin, self.listing)).encode()).hexdigest()[:32]
        copy = cache_root() / "shared" / key
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(copy.with_suffix(".lock")):
                if not copy.exists():
                    self._copy_to(copy.with_suffix(".partial")).rename(copy)
        except OSError as error:
            raise RunError(
                f"Can't copy {self.origin} from the driver to {copy} on node "
                f"{ray.util.get_node_ip_address()}: {error}. Set ISOTRAIN_CACHE on that node to "
                "a folder with room."
            ) from error
        return copy

    def _copy_to(self, target: Path) -> Path:
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        read: Any = ray.remote(_read_chunk).options(**on_node(self.driver_node))
        for name, size, _ in self.listing:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with (target / name).open("wb") as file:
                for offset in range(0, size, _CHUNK_BYTES):
                    file.write(ray.get(read.remote(self.origin / name, offset)))
                if file.tell() != size:
                    raise RunError(f"{self.origin / name} changed during the run. Run it again.")
        return target


def _listing(folder: Path) -> Listing:
    files = ((path, path.stat()) for path in sorted(folder.rglob("*")) if path.is_file())
    return tuple((str(p.relative_to(folder)), s.st_size, s.st_mtime_ns) for p, s in files)


def _read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)
