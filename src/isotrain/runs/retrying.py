"""Try a storage operation again if its error may pass. Nothing else in a run folder retries."""

import errno
import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from isotrain.errors import IsotrainError
from isotrain.system import progress

Result = TypeVar("Result")

PATIENCE_SECONDS = 120.0
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 15.0

_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN),
}
_STATUSES = {408, 429, 500, 502, 503, 504}
# S3 gives these with a status in the 400s. NoSuchUpload can follow a completion whose answer
# was lost.
_CODES = {
    *("RequestTimeout", "BadDigest", "XAmzContentSHA256Mismatch", "IncompleteBody"),
    *("ConditionalRequestConflict", "OperationAborted", "NoSuchUpload"),
}
# By name, to import neither botocore nor aiohttp, which don't derive these from Python's own.
_CLASSES = {
    *("ConnectionError", "TimeoutError", "HTTPClientError", "IncompleteReadError"),
    *(
        "ResponseParserError",
        "ClientConnectionError",
        "ClientPayloadError",
        "FlexibleChecksumError",
    ),
}
_jitter = random.SystemRandom()  # A draw from the global generator would change the training.

logger = logging.getLogger(__name__)


def retried(action: Callable[[], Result]) -> Result:
    """Call `action`, which must be safe to repeat, until PATIENCE_SECONDS after its first error."""
    deadline, pause = math.inf, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return action()
        except Exception as error:
            if not _may_pass(error):
                raise
            reason = str(getattr(error, "strerror", None) or error).rstrip(".") or repr(error)
            deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
            if time.monotonic() >= deadline:
                # With no cause, so that a surrounding call doesn't start the wait again.
                raise OSError(f"{reason} (retried for {PATIENCE_SECONDS:g} s)") from None
        logger.warning("Retrying after a storage error: %s", reason)
        progress.advance()
        time.sleep(pause * _jitter.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def server_answer(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and the error code that S3 gave, if `error` comes from an answer of S3's."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and "Error" in response:
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status, response["Error"].get("Code")
    return None, None


def _may_pass(error: Exception) -> bool:
    if isinstance(error, IsotrainError):
        return False
    status, code = server_answer(error)
    if status is not None:  # The errno says little here: s3fs gives EIO for any unknown code.
        return status in _STATUSES or code in _CODES
    return any(
        getattr(cause, "errno", None) in _ERRNOS
        or getattr(cause, "status", None) in _STATUSES  # A web server's answer, from aiohttp.
        or any(kind.__name__ in _CLASSES for kind in type(cause).__mro__)
        for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
