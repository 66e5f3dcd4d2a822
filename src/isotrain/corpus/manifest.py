"""manifest.json: what a corpus holds. Its shards, end to end, are one stream of tokens."""

from typing import Any, Literal

from pydantic import BaseModel

from isotrain.data.cache import Tally
from isotrain.runs.checkpoints import digest

MANIFEST = "manifest.json"
UNFINISHED = "UNFINISHED"
"""The file that marks a folder while `prepare` writes it. A manifest overrules it."""
CORPUS_FORMAT = 1
PAGE_TOKENS = 1 << 20
"""A shard is checked and fetched in pages of this many tokens. Its last page may be shorter."""


class Shard(BaseModel):
    """A file of little-endian token ids and nothing else, as nanoGPT writes them."""

    name: str
    tokens: int
    checksums: list[int]
    """The CRC-32 of each page."""


class Vocabulary(BaseModel):
    """Enough of a tokenizer to tell whether another one gives the ids the same meaning."""

    name: str
    size: int
    digest: str
    end_token: int

    @classmethod
    def of(cls, tokenizer: Any, name: str, size: int | None = None) -> "Vocabulary":
        """With `size`, tokens that were added after the first `size` are left out."""
        size = min(size or len(tokenizer), len(tokenizer))
        tokens = _digest_of_tokens(tokenizer, size)
        return cls(name=name, size=size, digest=tokens, end_token=tokenizer.eos_token_id)

    def suits(self, tokenizer: Any) -> bool:
        """Whether it has the same tokens under the same ids, and perhaps more after them."""
        return _digest_of_tokens(tokenizer, min(self.size, len(tokenizer))) == self.digest


def _digest_of_tokens(tokenizer: Any, size: int) -> str:
    return digest(tokenizer.convert_ids_to_tokens(list(range(size))))


class Manifest(BaseModel):
    kind: Literal["isotrain-corpus"] = "isotrain-corpus"
    corpus_format: int = CORPUS_FORMAT
    dtype: Literal["<u2", "<u4"]
    vocabulary: Vocabulary | None
    """None for a flat token file, which doesn't say."""
    block_size: int | None = None
    """The --max-length that `prepare` was given. It is the default for training."""
    documents: int
    highest_token: int
    tally: Tally
    made_from: dict[str, str] = {}
    """Digests by which `prepare` recognises its own options and rows."""
    shards: list[Shard]
