"""Tell whether a source of data is a corpus, and open it."""

import os
import posixpath
import re
from typing import Any

from isotrain.corpus.base import Corpus
from isotrain.corpus.flat import HEAD_BYTES, open_flat, other_content
from isotrain.corpus.manifest import MANIFEST, UNFINISHED
from isotrain.corpus.page_cache import most_bytes
from isotrain.corpus.prepared import KIND, open_prepared, unfinished
from isotrain.credentials import public
from isotrain.data.locations import find_files, resolve, storage_errors
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.folders import in_natural_order, is_hidden, name_files, note_on_split
from isotrain.data.readers.formats import format_of
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import files_of_split, notes_on_list, refuse_split
from isotrain.data.storage import kind_of
from isotrain.errors import InputError, counted
from isotrain.events import Listener

# What nanoGPT and others leave beside token files. With any other file, the folder is plain data.
_COMPANION = re.compile(
    r".*\.(py|sh|pkl|idx|log|ya?ml)|(readme|licen[sc]e)(\.\w+)?|merges\.txt"
    r"|(meta|metadata|config|vocab|added_tokens|special_tokens_map)\.json|tokenizer.*",
    re.IGNORECASE,
)


def is_corpus(source: object) -> bool:
    """Whether `source` is a prepared folder, finished or not, or flat token files.

    It looks at the first bytes of a manifest or a .bin file, and opens nothing else.
    """
    listed = ((name, _names_inside(name)) for name in _locations(source))
    return any(_is_prepared(*each) or _has_token_files(*each) for each in listed)


def open_corpus(
    source: object,
    tokenizer: Any,
    split: str | None,
    emit: Listener,
    split_option: str = "--train-split",
) -> Corpus:
    """Open a source for which `is_corpus` holds. `split_option` names `split` in messages."""
    names, purpose = _locations(source), Purpose(split_option=split_option)
    if prepared := [name for name in names if _is_prepared(name, _names_inside(name))]:
        if len(names) > 1:
            raise InputError(
                f"{prepared[0]} is a prepared corpus, which can't be one of a list. To train on "
                "several sources, give each as --mix."
            )
        refuse_split(split, names[0], purpose)
        corpus = open_prepared(names[0], tokenizer)
    else:
        files, notes = [], notes_on_list(names, split)
        for name in names:
            files += _files_of_split(name, split, purpose, notes)
        name = public(names[0]) + " and the other files" * (len(names) > 1)
        corpus = open_flat(name, files, tokenizer, notes, emit)
    if corpus.stream.is_remote:
        most_bytes()  # Refuse a bad bound before the workers start.
    return corpus


def _locations(source: object) -> list[str]:
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    # A list of strings is a list of texts.
    if isinstance(source, list | tuple) and all(isinstance(item, os.PathLike) for item in source):
        return [os.fspath(item) for item in source]
    return []


def _path_of(name: str) -> str:
    return name.partition("?")[0] if name.startswith(("http://", "https://")) else name


def _is_bin(name: str) -> bool:
    return _path_of(name).lower().endswith(".bin")


def _names_inside(name: str) -> list[str]:
    """What a folder holds at its top. For anything else, nothing."""
    if "://" in name and (format_of(_path_of(name)) or _is_bin(name)):
        return []
    with storage_errors(name):
        filesystem, path = resolve(name)
        if "http" in filesystem.protocol:  # A web server may have no listing.
            asked = [MANIFEST, UNFINISHED] * ("?" not in name)
            return [each for each in asked if filesystem.exists(posixpath.join(path, each))]
        filesystem.invalidate_cache()
        entries = (
            filesystem.ls(path, detail=False) if kind_of(filesystem, path) == "directory" else []
        )
    inside = (posixpath.basename(each.rstrip("/")) for each in entries if each.rstrip("/") != path)
    return [each for each in inside if not is_hidden(each)]


def _is_prepared(name: str, inside: list[str]) -> bool:
    if MANIFEST not in inside:
        return UNFINISHED in inside
    others = set(inside) - {MANIFEST, UNFINISHED}
    if others and all(map(_is_bin, others)):  # Even if the manifest is damaged.
        return True
    # Plain data may have a manifest.json too.
    with storage_errors(name):
        filesystem, path = resolve(name)
        return KIND.encode() in filesystem.cat_file(posixpath.join(path, MANIFEST), 0, 256)


def _has_token_files(name: str, inside: list[str]) -> bool:
    is_pattern = re.search(r"[*?[]", _path_of(name)) and not format_of(name)
    in_folder = any(map(_is_bin, inside))
    if not (_is_bin(name) or is_pattern or in_folder):
        return False
    try:
        found, _ = find_files(name)
    except InputError:
        if in_folder:
            raise
        return False  # Whoever opens it next reports that.
    paths = [path for path, file in found.items() if _is_bin(file.name)]
    if not paths or not all(map(_is_companion, found.keys() - paths)):
        return False
    # Text that is called .bin is still read as text.
    return other_content(_head(found[min(paths)])) is None


def _head(file: DataFile) -> bytes:
    with storage_errors(file.name), file.filesystem.open(file.path, cache_type="none") as stream:
        head: bytes = stream.read(HEAD_BYTES)
    return head


def _is_companion(path: str) -> bool:
    return bool(_COMPANION.fullmatch(path.partition("/")[0]))


def _files_of_split(
    name: str, split: str | None, purpose: Purpose, notes: list[str]
) -> list[DataFile]:
    """The token files that `split` picks at one location. What is left out goes into `notes`."""
    found, kind = find_files(name)
    paths = in_natural_order(path for path, file in found.items() if _is_bin(file.name))
    if not paths:
        raise InputError(
            f"{name} is listed with token files, and is none. To train on both, give each as --mix."
        )
    if kind == "file":
        refuse_split(split, name, purpose)
        return [*found.values()]
    _refuse_unfinished([found[path] for path in paths])
    chosen, picked, remarks = files_of_split(
        paths, split, name, purpose, classes={}, pattern=kind is None, alone=True
    )
    notes += remarks
    if skipped := found.keys() - paths:
        notes.append(
            f"{name}: skipped {counted(len(skipped), 'file')}: {name_files(skipped, paths)}."
        )
    if others := set(paths) - set(chosen):
        notes.append(note_on_split(name, picked, chosen, others, purpose))
    return [found[path] for path in chosen]


def _refuse_unfinished(files: list[DataFile]) -> None:
    """A pattern would take the shards that `prepare` has written so far, and any stale ones."""
    for file in {posixpath.dirname(file.path): file for file in files}.values():
        inside = _names_inside(folder := posixpath.dirname(file.name) or ".")
        if UNFINISHED in inside and MANIFEST not in inside:
            raise unfinished(public(folder))
