"""Open a folder that `isotrain prepare` wrote. No shard is read."""

import json
import posixpath
from typing import Any

from pydantic import ValidationError

from isotrain.corpus.base import Corpus
from isotrain.corpus.manifest import CORPUS_FORMAT, MANIFEST, Manifest, Vocabulary
from isotrain.corpus.stream import TokenStream
from isotrain.credentials import public
from isotrain.errors import InputError
from isotrain.runs.retrying import retried
from isotrain.runs.storage import Folder
from isotrain.system.files import reading

KIND: str = Manifest.model_fields["kind"].default
_REMEDY = "Copy the corpus again, or prepare it again."


def open_prepared(location: str, tokenizer: Any) -> Corpus:
    folder, name = Folder.at(location), public(location)
    manifest = _read_manifest(folder)
    stream = TokenStream(manifest, [folder / shard.name for shard in manifest.shards])
    for shard in manifest.shards:
        if shard.tokens < 0 or len(shard.checksums) != -(-shard.tokens // stream.page_tokens):
            raise InputError(
                f"{folder / MANIFEST} is damaged: the checksums of {shard.name} don't fit its "
                f"{shard.tokens:,} tokens. {_REMEDY}"
            )
    notes = _check_vocabulary(manifest.vocabulary, tokenizer, name) if manifest.vocabulary else []
    _check_sizes(folder, manifest, stream.dtype.itemsize)
    return Corpus(name, manifest, stream, notes)


def unfinished(name: str) -> InputError:
    return InputError(
        f"{name} is an unfinished corpus. Wait for `isotrain prepare` to end or, if it has "
        "stopped, run the same command again."
    )


def _read_manifest(folder: Folder) -> Manifest:
    damaged = f"{folder / MANIFEST} is damaged"
    try:
        stored = json.loads(folder.read(MANIFEST))
    except FileNotFoundError:
        raise unfinished(str(folder)) from None
    except ValueError as error:
        raise InputError(f"{damaged}: {error}. {_REMEDY}") from None
    if not isinstance(stored, dict) or stored.get("kind") != KIND:
        raise InputError(
            f"{folder / MANIFEST} was not written by `isotrain prepare`. If the .bin files beside "
            f"it hold tokens, give the pattern {folder / '*.bin'} in quotes."
        )
    if (version := stored.get("corpus_format")) not in range(1, CORPUS_FORMAT + 1):
        raise InputError(
            f"{folder} has corpus format {version}, and this isotrain reads formats up to "
            f"{CORPUS_FORMAT}. Upgrade isotrain to open it."
        )
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{damaged} at {place}: {first['msg']}. {_REMEDY}") from None


def _check_vocabulary(stored: Vocabulary, tokenizer: Any, name: str) -> list[str]:
    if not stored.suits(tokenizer):
        raise InputError(
            f"{name} was prepared with the tokenizer {stored.name} ({stored.size:,} tokens), and "
            f"its ids mean other tokens to this run's tokenizer ({len(tokenizer):,} tokens). Give "
            "that one as --tokenizer, or prepare the corpus again with this one."
        )
    if stored.end_token == tokenizer.eos_token_id:
        return []
    return [
        f"The documents in {name} end with {tokenizer.convert_ids_to_tokens(stored.end_token)!r}, "
        f"but this run's tokenizer takes {tokenizer.eos_token!r} for the end of a document."
    ]


def _check_sizes(folder: Folder, manifest: Manifest, width: int) -> None:
    """One listing finds a copy that was cut short, which a run might otherwise meet after days."""
    filesystem, path = folder.connect()
    if "http" in filesystem.protocol:  # A web server has no listing to rely on.
        return
    with reading(folder):
        entries = retried(lambda: filesystem.ls(path, detail=True))
    sizes = {posixpath.basename(entry["name"]): entry["size"] for entry in entries}
    for shard in manifest.shards:
        if (size := sizes.get(shard.name)) != shard.tokens * width:
            problem = f"has {size:,} bytes, not {shard.tokens * width:,}" if size else "is missing"
            raise InputError(f"The shard {folder / shard.name} {problem}. {_REMEDY}")
