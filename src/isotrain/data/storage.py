"""Look up and list files through fsspec, without taking a storage error for a missing file.

fsspec's `isfile`, `isdir` and `exists` answer False on any error, and its `walk`, `find` and `glob`
leave out the folders that they fail to list. Only `info` and `ls` raise, so only they are used.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from isotrain.data.readers.folders import is_hidden


def kind_of(filesystem: Any, path: str) -> str | None:
    """Return "file", "directory" or "other", or None if nothing is at `path`."""
    try:
        return str(filesystem.info(path)["type"])
    except (FileNotFoundError, NotADirectoryError) as error:
        # fsspec reports every failed HTTP request as a missing file, with the real error as cause.
        cause = error.__cause__
        if cause and "http" in filesystem.protocol and getattr(cause, "status", None) != 404:
            raise cause from None
        return None


def list_files(filesystem: Any, root: str, pattern: str, *, follow_links: bool) -> dict[str, Any]:
    """Return the entries of the visible files below `root` ("" or ending in "/"), by relative path.

    Folders in which `pattern` can't match are not entered. A linked folder is entered only once.
    """
    filesystem.invalidate_cache()  # A listing cached by an earlier call may lack new files.
    visited = set()

    def walk(folder: str, pattern: str) -> Iterator[tuple[str, Any]]:
        if follow_links:
            if (real := Path(root + folder).resolve()) in visited:
                return
            visited.add(real)
        first, _, rest = pattern.partition("/")
        for entry in sorted(filesystem.ls(root + folder, detail=True), key=lambda e: e["name"]):
            name = f"{entry['name'].strip('/')}/".removeprefix((root + folder).lstrip("/"))[:-1]
            # An object store also lists the placeholder of the folder itself, with an empty name.
            if not name or is_hidden(name):
                continue
            linked = follow_links and entry["islink"]
            if (kind_of(filesystem, entry["name"]) if linked else entry["type"]) != "directory":
                yield folder + name, entry
            elif first == "**" or (rest and fnmatchcase(name, first)):
                yield from walk(f"{folder}{name}/", first if first == "**" else rest)

    return dict(walk("", pattern))
