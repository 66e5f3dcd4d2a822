"""`Corpus`: a prepared folder or some flat token files, once they have been opened and checked."""

from dataclasses import dataclass, field

from isotrain.corpus.blocks import Blocks
from isotrain.corpus.manifest import Manifest
from isotrain.corpus.stream import TokenStream


@dataclass(frozen=True)
class Corpus:
    name: str
    """The location as the user gave it, without credentials."""
    manifest: Manifest
    stream: TokenStream
    notes: list[str] = field(default_factory=list)
    """What the user should be told about the files."""

    def blocks(self, size: int) -> Blocks:
        manifest = self.manifest
        return Blocks(
            self.stream,
            size,
            start=0,
            stop=self.stream.tokens,
            name=self.name,
            documents=manifest.documents,
            highest_token=manifest.highest_token,
            tally=manifest.tally,
        )
