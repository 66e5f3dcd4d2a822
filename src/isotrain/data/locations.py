"""Find the files that a path, a pattern or a URL names, without opening any of them."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import fsspec

from isotrain.credentials import lacks_credential, public, remember
from isotrain.data.readers.base import DataFile
from isotrain.data.spool import Spool
from isotrain.data.storage import kind_of, list_files
from isotrain.errors import InputError, did_you_mean


def find_files(name: str, spool: Spool | None = None) -> tuple[dict[str, DataFile], str | None]:
    """Return the files by their paths below `name`, and its kind, which is None for a pattern."""
    with storage_errors(name):
        found, kind = _find_files(name)
    remote = "://" in name  # A local file is stamped without its entry, which takes memory.
    return {
        path: replace(file, spool=spool, listed=file.listed if remote else None)
        for path, file in found.items()
    }, kind


def _find_files(name: str) -> tuple[dict[str, DataFile], str | None]:
    filesystem, path = resolve(name)
    kind = kind_of(filesystem, path)
    if kind == "file":
        return {"": DataFile(filesystem, path, name)}, kind
    if kind == "directory":
        root = posixpath.join(path, "")
        inside = list_files(filesystem, root, "**", follow_links="://" not in name)
        return {
            file: DataFile(filesystem, root + file, posixpath.join(name, file), entry)
            for file, entry in inside.items()
        }, kind
    if kind is not None or name == "-":
        raise InputError(
            f"{name} is a pipe or a device, but data is read more than once. Save it to a file."
        )
    if not (wildcard := re.search(r"[*?]", name) or re.search(r"\[", name)):
        raise InputError(f"{name}: no such file or folder.{suggestion(name)}")
    if not (files := _match_pattern(filesystem, name, wildcard.start())):
        raise InputError(f"{name}: no such file, and no file matches it as a pattern.")
    return files, None


def _match_pattern(filesystem: Any, name: str, first_wildcard: int) -> dict[str, DataFile]:
    prefix = name[: name.rfind("/", 0, first_wildcard) + 1]
    # Brackets in the name of a folder that exists are not a pattern.
    while "[" in prefix and kind_of(filesystem, resolve(prefix)[1]) != "directory":
        prefix = name[: name.rfind("/", 0, prefix.rindex("[")) + 1]
    root, pattern = resolve(prefix or ".")[1].rstrip("/") + "/", name.removeprefix(prefix)
    try:
        matches = re.compile(fsspec.utils.glob_translate(pattern)).match
    except ValueError as error:
        raise InputError(f"{name} is not a valid pattern: {error}") from None
    if kind_of(filesystem, root) is None:
        return {}
    entries = list_files(filesystem, root, pattern, follow_links=False)
    return {
        file: DataFile(filesystem, root + file, prefix + file, entries[file])
        for file in filter(matches, entries)
        # A missing file, such as a broken link, is kept so that opening it fails.
        if kind_of(filesystem, root + file) in ("file", None)
    }


def resolve(name: str) -> tuple[Any, str]:
    if not name:
        raise InputError("The data path is an empty string. Give a file, a folder or a URL.")
    if "://" not in name:
        return fsspec.filesystem("file"), Path(name).expanduser().absolute().as_posix()
    if lacks_credential(name):
        raise InputError(
            f"{name} lacks its credential, which a run never stores. Give the whole URL, with "
            "a valid credential in place of ***."
        )
    remember(name)
    filesystem, path = fsspec.core.url_to_fs(name)
    return filesystem, path


@contextmanager
def storage_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each object store's client has its own exception classes.
        raise InputError(f"Can't open {public(name)[:200]}: {error}") from None


def suggestion(name: str, *, same_stem: bool = False) -> str:
    """Suggest a correction for the first component of a local path that doesn't exist."""
    if "://" in name:
        return ""
    missing = Path(name).expanduser()
    while not missing.parent.exists():
        missing = missing.parent
    try:
        beside = [entry.name for entry in missing.parent.iterdir()]
    except OSError:
        return ""
    if stems := [entry for entry in beside if entry.startswith(missing.name + ".")]:
        return f" Did you mean {min(stems)!r}?"
    return "" if same_stem else did_you_mean(missing.name, beside)
