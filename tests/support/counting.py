"""Count what is really read: on `counted://` URLs, and of local files."""

import io
import sys
from collections import Counter
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

opens, read_bytes = Counter(), Counter()
"""By file name."""
_watched = []


class _CountedFile(io.FileIO):
    def read(self, size=-1):
        content = super().read(size)
        read_bytes[Path(self.name).name] += len(content)
        return content


class CountedFileSystem(LocalFileSystem):
    protocol = "counted"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("counted://"))

    def _open(self, path, mode="rb", **_):
        return _CountedFile(self._strip_protocol(path))


def _audit(event, arguments):
    if event == "open" and _watched and str(arguments[0]).startswith(_watched[0]):
        opens[Path(arguments[0]).name] += 1


def watch(folder):
    """Count from zero, with every open of a file in `folder` by this process."""
    _watched[:] = [f"{folder}/"]
    opens.clear()
    read_bytes.clear()


fsspec.register_implementation("counted", CountedFileSystem, clobber=True)
sys.addaudithook(_audit)
