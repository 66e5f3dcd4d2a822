"""Synthetic corpora, written from the documented format and without isotrain's own writer."""

import hashlib
import json
import zlib
from pathlib import Path

import fsspec
import numpy as np

from isotrain.corpus import manifest


def random_ids(count, vocabulary=90, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count)


def write_corpus(location, ids, tokenizer, cuts=(), dtype="<u2", **changes):
    """Shards end at `cuts`. `changes` replace entries of the manifest."""
    if isinstance(location, Path):
        location.mkdir(parents=True, exist_ok=True)
    filesystem, folder = fsspec.url_to_fs(str(location))
    shards, page = [], manifest.PAGE_TOKENS
    for number, part in enumerate(np.split(np.asarray(ids, dtype), cuts)):
        filesystem.pipe_file(f"{folder}/{number:05}.bin", part.tobytes())
        checksums = [zlib.crc32(part[at : at + page]) for at in range(0, len(part), page)]
        shards.append({"name": f"{number:05}.bin", "tokens": len(part), "checksums": checksums})
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    stored = {
        "kind": "isotrain-corpus",
        "corpus_format": 1,
        "dtype": dtype,
        "vocabulary": {
            "name": "tiny",
            "size": len(tokens),
            "digest": hashlib.sha256(json.dumps(tokens).encode()).hexdigest(),
            "end_token": tokenizer.eos_token_id,
        },
        "documents": int(np.sum(np.asarray(ids) == tokenizer.eos_token_id)),
        "highest_token": int(np.max(ids, initial=0)),
        "tally": {},
        "shards": shards,
    }
    filesystem.pipe_file(f"{folder}/manifest.json", json.dumps(stored | changes).encode())
    return location


def use_small_pages(monkeypatch, tokens):
    """So that a corpus of many pages is small. Workers learn the size from what they are sent."""
    for module in ("manifest", "stream", "flat"):
        monkeypatch.setattr(f"isotrain.corpus.{module}.PAGE_TOKENS", tokens)


def read_all(blocks):
    return [int(each) for row in blocks.read(np.arange(len(blocks))) for each in row["input_ids"]]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
