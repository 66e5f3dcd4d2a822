"""Texts to prepare, the tokens that they must give, and what a corpus's folder holds."""

import json
import random

import fsspec
import numpy as np
from transformers import AutoTokenizer

from tests.support.tiny import sentence

PIECE = 4000


def texts(count, seed=0):
    """Every 17th is blank."""
    generator = random.Random(seed)
    lengths = (0 if number % 17 == 5 else generator.choice([1, 9, 90]) for number in range(count))
    return [sentence(generator, length) for length in lengths]


def write(path, rows):
    """JSON Lines, compressed as the name says."""
    with fsspec.open(str(path), "wt", compression="infer", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n")
    return path


def reference(model, documents):
    """One plain call of the tokenizer for each document, with its own special tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = ([*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in documents if text)
    return [token for row in rows for token in row]


def contents(folder):
    """Every file's bytes, hidden ones too."""
    filesystem, root = fsspec.core.url_to_fs(str(folder), use_listings_cache=False)
    filesystem.invalidate_cache()
    return {path[len(root) + 1 :]: filesystem.cat_file(path) for path in filesystem.find(root)}


def manifest(folder):
    return json.loads(contents(folder)["manifest.json"])


def stream(folder):
    files, listed = contents(folder), manifest(folder)
    names = [shard["name"] for shard in listed["shards"]]
    assert sorted(files) == [*names, "manifest.json"]
    return np.frombuffer(b"".join(files[name] for name in names), listed["dtype"]).tolist()
