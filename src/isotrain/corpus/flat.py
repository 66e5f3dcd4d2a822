"""Flat token files, as nanoGPT and llm.c write them. One scan gives each its checksums."""

import re
import struct
import zlib
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from isotrain.corpus.base import Corpus
from isotrain.corpus.manifest import PAGE_TOKENS, Manifest, Shard
from isotrain.corpus.pages import read_range
from isotrain.corpus.stream import TokenStream
from isotrain.credentials import public
from isotrain.data.cache import Tally
from isotrain.data.readers.base import DataFile
from isotrain.errors import InputError
from isotrain.events import Activity, Listener
from isotrain.runs.checkpoints import digest
from isotrain.runs.storage import Folder
from isotrain.system.scratch import cache_root

Dtype = Literal["<u2", "<u4"]

HEAD_BYTES = 1 << 16
_HEADER_BYTES = 1024
# llm.c's header is 256 int32s, of which the first three are a magic number, a version and a count.
_HEADERS: dict[bytes, Dtype] = {
    struct.pack("<ii", 20240520, 1): "<u2",
    struct.pack("<ii", 20240801, 7): "<u4",
}
_SIGNATURES = {
    "a zip archive, such as a model's weights": rb"PK\x03\x04",
    "a model's weights": rb"\x80\x02\x8a\x0a\x6c\xfc|GGUF|[\s\S]{4}\0{4}\{\"",
    "a NumPy file with a header": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x04\x05]\x95",
    "a Parquet file": rb"PAR1",
    "compressed": rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd",
    "text": rb"\xff\xfe|\xfe\xff",  # UTF-16's byte order mark.
}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_FEWEST_TO_JUDGE = 32


class _Scan(BaseModel):
    dtype: Dtype
    offset: int
    tokens: int
    checksums: list[int] = []
    highest_token: int = 0
    documents: int = 0


def other_content(head: bytes) -> str | None:
    """What a file that begins so is, if it is plainly no token file."""
    for content, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return content
    # Even among random ids, one byte in ten is a control character.
    return "text" if len(_CONTROL_BYTE.findall(head)) * 100 < len(head) else None


def open_flat(
    name: str, files: list[DataFile], tokenizer: Any, notes: list[str], emit: Listener
) -> Corpus:
    """`files` are joined in this order."""
    scans = [_remembered_scan(file, tokenizer, emit) for file in files]
    if len({scan.dtype for scan in scans}) > 1:
        raise InputError(f"{name} has both 16-bit and 32-bit token files. Give only one kind.")
    manifest = Manifest(
        dtype=scans[0].dtype,
        vocabulary=None,
        documents=sum(scan.documents for scan in scans),
        highest_token=max(scan.highest_token for scan in scans),
        tally=Tally(),
        shards=[
            Shard(name=public(file.name), tokens=scan.tokens, checksums=scan.checksums)
            for file, scan in zip(files, scans, strict=True)
        ],
    )
    stream = TokenStream(manifest, [*map(_location, files)], [scan.offset for scan in scans])
    note = (
        f"{name}: read as {stream.tokens:,} token ids of {8 * stream.dtype.itemsize} bits, the "
        f"highest of which is {manifest.highest_token:,}."
    )
    if 2 * manifest.highest_token < len(tokenizer):
        note += (
            f" The tokenizer has {len(tokenizer):,} tokens, so check that it is the one that made "
            "these ids, and if not, give that one as --tokenizer."
        )
    return Corpus(name, manifest, stream, [*notes, note])


def _location(file: DataFile) -> Folder:
    return Folder.at(file.name) if "://" in file.name else Folder(file.path)


def _remembered_scan(file: DataFile, tokenizer: Any, emit: Listener) -> _Scan:
    stamp, notes = file.stamp, Folder(str(cache_root() / "token-files"))
    if stamp.size is None:
        raise InputError(f"The server of {file.name} doesn't give its size. Download the file.")
    vocabulary = len(tokenizer), tokenizer.eos_token_id
    key = digest([str(_location(file)), stamp.size, stamp.version, vocabulary, PAGE_TOKENS])[:32]
    with suppress(FileNotFoundError, ValueError):
        return _Scan.model_validate_json(notes.read(key))
    emit(Activity(f"Checking {file.name}"))
    scan = _scan(file, stamp.size, *vocabulary)
    if stamp.version is not None:
        notes.write(key, scan.model_dump_json().encode())
    return scan


def _scan(file: DataFile, size: int, vocabulary: int, end_token: int | None) -> _Scan:
    location, scan = _location(file), _layout(file, size, vocabulary)
    page_bytes = PAGE_TOKENS * np.dtype(scan.dtype).itemsize
    for start in range(scan.offset, size, page_bytes):
        page = read_range(location, start, min(start + page_bytes, size))
        ids = np.frombuffer(page, scan.dtype)
        if start == scan.offset:
            _check_width(file.name, ids, vocabulary)
        scan.checksums.append(zlib.crc32(page))
        scan.highest_token = max(scan.highest_token, int(ids.max()))
        if scan.highest_token >= vocabulary:
            raise InputError(
                f"{file.name}, read as ids of {8 * ids.itemsize} bits, has the id "
                f"{scan.highest_token:,}, and the tokenizer has only {vocabulary:,} tokens. If it "
                "is a token file, give the tokenizer that made it as --tokenizer."
            )
        ends = ids == end_token
        unended = start + page_bytes >= size and not ends[-1]
        scan.documents += int(np.count_nonzero(ends)) + unended
    return scan


def _layout(file: DataFile, size: int, vocabulary: int) -> _Scan:
    if not size:
        raise InputError(f"{file.name} is empty. Write the token file again.")
    head = read_range(_location(file), 0, min(size, HEAD_BYTES))
    if size >= _HEADER_BYTES and (dtype := _HEADERS.get(head[:8])):
        tokens = int.from_bytes(head[8:12], "little")
        if size != _HEADER_BYTES + tokens * np.dtype(dtype).itemsize:
            raise InputError(
                f"The header of {file.name} counts {tokens:,} tokens, which doesn't fit its "
                f"{size:,} bytes. Copy or download it again."
            )
        return _Scan(dtype=dtype, offset=_HEADER_BYTES, tokens=tokens)
    if content := other_content(head):
        raise InputError(
            f"{file.name} is {content}, and not a flat file of token ids. Give a pattern that "
            "leaves it out."
        )
    dtype = "<u2" if vocabulary <= 1 << 16 else "<u4"
    tokens, rest = divmod(size, width := np.dtype(dtype).itemsize)
    if rest:
        raise InputError(
            f"{file.name} has {size:,} bytes, which is no whole number of {8 * width}-bit token "
            f"ids. It is cut short, or not a token file for a tokenizer of {vocabulary:,} tokens."
        )
    return _Scan(dtype=dtype, offset=0, tokens=tokens)


def _check_width(name: str, ids: NDArray[Any], vocabulary: int) -> None:
    """Read at half its width, a file has the ids' upper halves, 0 to 3, in every other place."""
    if len(ids) >= _FEWEST_TO_JUDGE and ids[1::2].max() < min(4, ids[::2].max()):
        bits = 8 * ids.itemsize
        raise InputError(
            f"{name} seems to hold ids of more than {bits} bits, since every other one is about 0. "
            f"For a tokenizer of {vocabulary:,} tokens, write it as uint{bits}. If another "
            "tokenizer made it, give that one as --tokenizer."
        )
