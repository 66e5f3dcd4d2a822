"""What a run folder needs of S3 beyond fsspec's interface: parts, conditions and single tries."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec

from isotrain.runs.retrying import retried, server_answer

PROTOCOLS = ("s3", "s3a")
_PART_BYTES = 16 << 20
_MOST_PARTS = 10_000
_SEND_SECONDS = 15.0
_JOIN_SECONDS = 120.0
_SLOWEST_BYTES_A_SECOND = 128 << 10


def connect(url: str, **settings: Any) -> tuple[Any, str]:
    """A client that tries each request once, because `retried` does the rest.

    botocore tries 5 times, s3fs repeats that 5 times and a read 5 times more, so a silent server
    would otherwise hold up one call for half an hour.
    """
    config = settings
    for protocol in PROTOCOLS:
        config |= fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
    config["retries"] = {"total_max_attempts": 1}
    filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False, config_kwargs=config)
    filesystem.retries = 1
    return filesystem, path


def part_bytes(size: int) -> int:
    return max(_PART_BYTES, -(-size // _MOST_PARTS))


def upload(filesystem: Any, path: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
    """Send one part at a time. s3fs' own files can't repeat just the part that failed."""
    call = partial(filesystem.call_s3, **_address(filesystem, path))
    parts = _regrouped(pieces, part_bytes(size))
    if size <= _PART_BYTES:
        call("put_object", **_sending(b"".join(parts)))
        return
    call = partial(call, UploadId=call("create_multipart_upload")["UploadId"])
    try:
        sent = []
        for number, part in enumerate(parts, 1):
            answer = retried(partial(call, "upload_part", PartNumber=number, **_sending(part)))
            sent.append({"PartNumber": number, "ETag": answer["ETag"]})
        # A server may be silent while it joins the parts, and s3fs would wait only 15 seconds.
        patient, _ = connect(f"s3://{path}", read_timeout=_JOIN_SECONDS)
        whole = call.keywords | {"MultipartUpload": {"Parts": sent}}
        retried(partial(patient.call_s3, "complete_multipart_upload", **whole))
    except BaseException:
        with suppress(Exception):
            call("abort_multipart_upload")
        raise


def abort_uploads(filesystem: Any, path: str) -> None:
    """Free the parts that killed writers left below `path`. No listing of files shows them."""
    bucket, prefix, _ = filesystem.split_path(path)
    call = partial(filesystem.call_s3, Bucket=bucket)
    for each in call("list_multipart_uploads", Prefix=f"{prefix}/").get("Uploads", []):
        if each["Key"].startswith(f"{prefix}/"):  # Not every server applies the prefix.
            call("abort_multipart_upload", Key=each["Key"], UploadId=each["UploadId"])


def replace_if(filesystem: Any, path: str, content: bytes | None, etag: str | None) -> None:
    """Write the object, or delete it if `content` is None, unless its ETag is no longer `etag`.

    An `etag` of None stands for no object. Only reading it back tells whose write won, since a
    repeated request is refused if its first try went through.
    """
    method, body = ("delete_object", {}) if content is None else ("put_object", _sending(content))
    call = partial(filesystem.call_s3, method, **body, **_address(filesystem, path))
    try:
        call(**{"IfMatch": etag} if etag else {"IfNoneMatch": "*"})
    except OSError as error:
        status, code = server_answer(error)
        if status == 501:  # A server that imitates S3 may not implement conditions.
            call()
        elif status != 412 and code != "NoSuchKey":
            raise


def _sending(body: bytes | bytearray) -> dict[str, Any]:
    """The client limits its wait for an answer, but not for a server that has stopped reading."""
    return {"Body": body, "timeout": _SEND_SECONDS + len(body) / _SLOWEST_BYTES_A_SECOND}


def _address(filesystem: Any, path: str) -> dict[str, str]:
    bucket, key, _ = filesystem.split_path(path)
    return {"Bucket": bucket, "Key": key}


def _regrouped(pieces: Iterable[bytes | memoryview], size: int) -> Iterator[bytearray]:
    """Parts of exactly `size` bytes but for the last, which some servers insist on."""
    part = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            room = size - len(part)
            part += rest[:room]
            rest = rest[room:]
            if len(part) == size:
                yield part
                part = bytearray()
    if part:
        yield part
