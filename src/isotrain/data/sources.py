"""The one way in: whatever the user gave as data becomes a `Table`."""

import os
import posixpath
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from isotrain.config.reading import Reading
from isotrain.data.columns import list_names
from isotrain.data.readers import folders, hub, objects
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.combined import CombinedTable
from isotrain.data.readers.formats import format_of, open_file
from isotrain.data.table import Table
from isotrain.errors import InputError, did_you_mean

_HUB_NAME = re.compile(r"([A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*", re.ASCII)
# Hub names do hold dots, as in "set-v1.1"; a file's extension starts with a letter.
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")


def open_table(
    source: object,
    reading: Reading | None = None,
    *,
    split: str | None = None,
    expected: Sequence[str] = (),
) -> Table:
    """Open a path, pattern, URL, hub name, list, frame or dataset, and check that it can be read.

    `split` chooses within a source that has splits. `expected` are column names that the caller
    will ask for, which help to find the header.
    """
    reading = reading or Reading()
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_location(source, reading, split, expected)
    if _is_a(source, "datasets", "Dataset") or _is_a(source, "datasets", "DatasetDict"):
        return hub.from_splits(source, split, "the dataset")
    if isinstance(source, list | tuple) and source and all(map(_is_path, source)):
        return _open_all([os.fspath(item) for item in source], reading, split, expected)
    folders.refuse_split(split, f"The {type(source).__name__}")
    if isinstance(source, list | tuple):
        return objects.ListTable(source)
    if _is_a(source, "pandas", "DataFrame"):
        return objects.FrameTable(source)
    if _is_a(source, "ray.data", "Dataset"):
        return objects.RayTable(source)
    advice = " For a dict of columns, pass pandas.DataFrame(data)." * isinstance(source, Mapping)
    raise InputError(
        f"Can't read data from a {type(source).__name__}. Give a path, a list of texts or of "
        f"dicts, a pandas DataFrame, a datasets.Dataset or a Ray Dataset.{advice}"
    )


def _is_path(item: object) -> bool:
    return isinstance(item, os.PathLike)


def _is_a(source: object, module: str, kind: str) -> bool:
    # An object can't come from a library that was never imported.
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], kind))


def _open_location(
    source: str | os.PathLike[str], reading: Reading, split: str | None, expected: Sequence[str]
) -> Table:
    name = os.fspath(source)
    filesystem, path = _resolve(name)

    def open_dataset(location: str) -> Table:
        return hub.open_dataset(
            location,
            reading.dataset_config,
            split,
            lambda files: _open_all(files, reading, None, expected, name),
        )

    kind = _kind(filesystem, path, name)
    if kind == "directory":
        inside = {posixpath.basename(entry) for entry in filesystem.ls(path, detail=False)}
        if hub.is_saved_dataset(inside):
            return hub.open_saved_dataset(name if "://" in name else path, name, split)
        if "://" not in name and (reading.dataset_config or hub.has_dataset_card(Path(path))):
            return open_dataset(path)
    elif kind is None and isinstance(source, str) and _may_be_on_the_hub(name):
        return open_dataset(name)
    return _open_all([name], reading, split, expected)


def _open_all(
    locations: list[str],
    reading: Reading,
    split: str | None,
    expected: Sequence[str],
    name: str | None = None,
) -> Table:
    files: list[DataFile] = []
    notes: list[str] = []
    for location in locations:
        files += _find_files(location, reading, split, notes)
    name = name or (locations[0] if len(locations) == 1 else f"{locations[0]} and the other files")
    if len(files) > 1:
        # Parallel writers leave empty parts behind.
        empty = [file.name for file in files if not file.head(1)]
        if empty and len(empty) < len(files):
            notes.append(f"{name}: passed over empty files: {list_names(empty)}.")
            files = [file for file in files if file.head(1)]
    parts = [open_file(file, reading, expected) for file in files]
    table = parts[0] if len(parts) == 1 else CombinedTable(name, parts)
    table.notes = notes + table.notes
    return table


def _find_files(name: str, reading: Reading, split: str | None, notes: list[str]) -> list[DataFile]:
    filesystem, path = _resolve(name)
    kind = _kind(filesystem, path, name)
    if kind == "file":
        folders.refuse_split(split, name)
        return [DataFile(filesystem, path, name)]
    if kind == "directory":
        root = path.rstrip("/") + "/"
        inside = [entry.removeprefix(root) for entry in _walk(filesystem, path, name)]
        chosen, passed = folders.choose_files(inside, name, reading.data_format, split)
        notes += passed
        return [DataFile(filesystem, root + file, posixpath.join(name, file)) for file in chosen]
    if kind is not None or name == "-":
        raise InputError(
            f"{name} is a pipe or a device, but data is read more than once. Save it to a file."
        )
    if wildcard := re.search(r"[*?]", name) or re.search(r"\[", name):
        shown_root = name[: name.rfind("/", 0, wildcard.start()) + 1]
        # Brackets in the name of a folder that exists are not a pattern.
        while "[" in shown_root and not filesystem.isdir(_resolve(shown_root)[1]):
            shown_root = name[: name.rfind("/", 0, shown_root.rindex("[")) + 1]
        root = _resolve(shown_root or ".")[1].rstrip("/") + "/"
        escaped = re.sub(r"([*?[])", r"[\1]", root)
        try:
            found = filesystem.glob(escaped + name.removeprefix(shown_root))
        except ValueError as error:
            raise InputError(f"{name} is not a valid pattern: {error}") from None
        matches = [match.removeprefix(root) for match in found if filesystem.isfile(match)]
        if matches := [match for match in matches if not folders.is_hidden(match)]:
            folders.refuse_split(split, name)
            return [
                DataFile(filesystem, root + match, shown_root + match)
                for match in folders.in_natural_order(matches)
            ]
        raise InputError(f"{name}: no such file, and no file matches it as a pattern.")
    raise InputError(f"{name}: no such file or folder.{_suggestion(name)}")


def _walk(filesystem: Any, path: str, name: str) -> list[str]:
    if "://" in name:
        return list(filesystem.find(path))

    def refuse(error: OSError) -> None:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.")

    # fsspec would pass over linked and unreadable folders without a word.
    found, seen = [], set()
    for folder, below, files in os.walk(path, onerror=refuse, followlinks=True):
        below.sort()
        if (real := Path(folder).resolve()) in seen:
            below.clear()
            continue
        seen.add(real)
        below[:] = [entry for entry in below if not folders.is_hidden(entry)]
        found += [(Path(folder) / file).as_posix() for file in files]
    return found


def _resolve(name: str) -> tuple[Any, str]:
    import fsspec

    if not name:
        raise InputError("The path of the data is empty.")
    if "://" not in name:
        return fsspec.filesystem("file"), Path(name).expanduser().absolute().as_posix()
    try:
        filesystem, path = fsspec.core.url_to_fs(name)
    except (ImportError, ValueError, OSError) as error:
        raise InputError(f"Can't open {name}: {error}") from None
    return filesystem, path


def _kind(filesystem: Any, path: str, name: str) -> str | None:
    """What is there: "file", "directory", "other", or None for nothing."""
    try:
        return str(filesystem.info(path)["type"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # Each store's client has errors of its own, for credentials too.
        raise InputError(f"Can't open {name[:200]}: {error}") from None


def _may_be_on_the_hub(name: str) -> bool:
    if not _HUB_NAME.fullmatch(name) or format_of(name) or _EXTENSION.search(name):
        return False
    owner, _, rest = name.partition("/")
    # A near miss in this folder is a slip of the finger, not a dataset.
    return not (rest and Path(owner).is_dir()) and not _suggestion(name, same_stem=True)


def _suggestion(name: str, *, same_stem: bool = False) -> str:
    """Did-you-mean for the first part of a local path that doesn't exist."""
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
