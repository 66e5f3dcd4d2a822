"""A folder of the driver's, copied to each node that doesn't already have the same bytes."""

import contextlib
import hashlib
import itertools
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ray
from filelock import FileLock

from isotrain.errors import RunError
from isotrain.system import progress
from isotrain.system.digests import digests
from isotrain.system.leases import lease_until_exit
from isotrain.system.scratch import cache_root
from isotrain.workers.base import Selection
from isotrain.workers.ray.connection import on_node

_CHUNK_BYTES = 32 * 2**20
_CHUNKS_IN_FLIGHT = 4


@dataclass(frozen=True)
class ClusterFolder:
    path: Path
    select: Selection
    sizes: dict[str, int]
    digests: list[str]
    origin: Path
    driver_node: str

    @classmethod
    def of(cls, folder: Path, select: Selection | None = None) -> Self:
        folder, select = folder.absolute(), select or _all_files
        files, node = select(folder), ray.get_runtime_context().get_node_id()
        return cls(folder, select, _sizes(folder, files), digests(files), folder, node)

    def local_path(self) -> Path:
        lease_until_exit(self.path)  # This node may have cached the same tokens itself.
        if self._is_in(self.path):
            return self.path
        key = hashlib.sha256(repr((self.sizes, self.digests)).encode()).hexdigest()[:32]
        copy = cache_root() / "shared" / key
        lease_until_exit(copy, str(self.origin))
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(copy.with_suffix(".lock")):
                if not self._is_in(copy):
                    self._copy_to(copy)
        except OSError as error:
            raise RunError(
                f"Can't copy {self.origin} from the driver to {copy} on node "
                f"{ray.util.get_node_ip_address()}: {error}. Set ISOTRAIN_CACHE on that node to "
                "a folder with room."
            ) from error
        return copy

    def _is_in(self, folder: Path) -> bool:
        with contextlib.suppress(OSError):
            files = self.select(folder)
            return _sizes(folder, files) == self.sizes and digests(files) == self.digests
        return False

    def _copy_to(self, target: Path) -> None:
        shutil.rmtree(target, ignore_errors=True)
        read: Any = ray.remote(_read_chunk).options(**on_node(self.driver_node))
        offsets = {name: range(0, size, _CHUNK_BYTES) for name, size in self.sizes.items()}
        requests = (read.remote(self.origin / name, at) for name in offsets for at in offsets[name])
        answers = _ahead(requests, _CHUNKS_IN_FLIGHT)
        for name in offsets:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with (target / name).open("wb") as file:
                for _ in offsets[name]:
                    file.write(ray.get(next(answers)))
                    progress.advance()
        if not self._is_in(target):
            raise RunError(f"{self.origin} changed during the run. Run it again.")


def _ahead(items: Iterator[Any], count: int) -> Iterator[Any]:
    """Yield `items`, having taken up to `count` from it that the caller has not finished with."""
    taken = deque(itertools.islice(items, count))
    while taken:
        yield taken.popleft()
        taken.extend(itertools.islice(items, 1))


def _all_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _sizes(folder: Path, files: Iterable[Path]) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def _read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)
