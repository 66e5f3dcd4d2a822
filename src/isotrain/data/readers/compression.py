"""Read gzip, bzip2, xz and zstd files, which are recognised by content and not by name."""

import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from typing import IO

from fsspec.compression import compr

from isotrain.errors import InputError

# fsspec prefers this module to `zstandard`, which reads a truncated file without an error.
if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

EXTENSION = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)
_SIGNATURE = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)


@contextmanager
def decompressed(stream: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    signature = _SIGNATURE.match(stream.read(10))
    stream.seek(0)
    if signature is None:
        yield stream
        return
    try:
        with compr[signature.lastgroup](stream, mode="rb") as content:
            if signature.lastgroup in ("bz2", "xz"):
                # A file may hold several streams. Python would stop at a damaged one as if the
                # file ended there, and has no public way to turn that off.
                content._buffer.raw._trailing_error = ()
            yield content
    except (EOFError, OSError, zlib.error, lzma.LZMAError, ZstdError) as error:
        # bz2 has no exception class of its own. Any other plain OSError comes from the storage.
        from_codec = isinstance(error, BadGzipFile) or str(error) == "Invalid data stream"
        if isinstance(error, OSError) and not from_codec:
            raise
        raise InputError(
            f"{name} is cut short or damaged ({error}). Copy or download it again."
        ) from None
