"""Keep credentials out of what isotrain stores and says.

`public` is for a location that is stored or shown, and `redact` for a message. Both put *** in
place of a credential, and leave everything else as it is.
"""

import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from urllib.parse import quote, unquote

MASK = "***"

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|signature|credentials?|(api|access|account|rl)key|jwt"
    r"|\b(sig|key|key id|pass|pwd|auth|authorization|code|hmac|sas|session|ticket|cookie))$"
)
_SHORTEST_SECRET = 8
"""A shorter value is hidden only inside its URL, because elsewhere it may be an ordinary word."""
_URL = re.compile(r"[^\s{}]*?://")
_BEARER = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=Bearer )[\w.~+/=-]{8,}")
_ESCAPED_AMPERSAND = "&amp;"


class _Patterns:
    """Finds the credentials in URLs, each of which ends at one of the characters in `ends`."""

    def __init__(self, ends: str, punctuation: str) -> None:
        self._login = re.compile(
            # In github://owner:repository@commit, and after a port, the @ is not that of a login.
            rf"(?<=://)(?<!github://)[^{ends}/:\[?#]*+:(?!:|\d*(?:[/?#]|$))"
            rf"(?:(?!://)[^{ends}])*(?=@)"
            # On the web, a user name without a password is a token.
            rf"|(?:(?<=http://)|(?<=https://))[^{ends}/?#]+(?=@)",
            re.IGNORECASE,
        )
        self._parameter = re.compile(
            rf"(?:[?#]|{_ESCAPED_AMPERSAND}|&)(?P<name>[\w.%-]{{1,60}}+)="
            rf"(?P<value>(?:(?!::\w+://)[^{ends}&#])+{punctuation})"
        )

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        if "@" in text:
            yield from (found.span() for found in self._login.finditer(text))
        for found in self._parameter.finditer(text):
            if _is_secret_name(found["name"]):
                yield found.span("value")

    def masked(self, text: str) -> str:
        pieces, done = [], 0
        for start, end in sorted(self.spans(text)):
            if start >= done:
                pieces += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*pieces, text[done:]])


_IN_LOCATION = _Patterns(r"\n", "")
_IN_TEXT = _Patterns(r"""\s"<>""", r"(?<![.,:;)'\]])")
_given: set[str] = set()
"""The credentials in this process's options. A library may quote one without its URL."""
_withheld: dict[str, str] = {}
"""The whole URL behind each location that this process has masked in a recipe."""


def public(location: str) -> str:
    """Return a URL with its credentials masked. A path, a name or a template is unchanged."""
    return _IN_LOCATION.masked(location) if _URL.match(location) else location


def lacks_credential(location: str) -> bool:
    """Whether `public` has masked a part of this location."""
    return "://" in location and (f"://{MASK}@" in location or f"={MASK}" in location)


def withhold(location: str) -> str:
    """Like `public`, but this process can still open the location, through `openable`."""
    if (masked := public(location)) != location:
        remember(location)
        _withheld[masked] = location
    return masked


def openable(location: str) -> str:
    """A stored location with its credential if that is known, or else with fsspec's own login."""
    return _withheld.get(location) or location.replace(f"://{MASK}@", "://")


def redact(text: str) -> str:
    """Return a message with the credentials in it masked."""
    ambient = {value.strip() for name, value in os.environ.items() if _is_secret(name, value)}
    for secret in sorted(_given | ambient, key=len, reverse=True):
        text = text.replace(secret, MASK + "@" * secret.endswith("@"))
    return _BEARER.sub(MASK, _IN_TEXT.masked(text))


def remember(value: object) -> None:
    """Have `redact` mask the credentials of a URL, or of a mapping such as `env_vars`."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if isinstance(item, str) and _is_secret(str(name), item):
                _given.add(item.strip())
            remember(item)
    elif isinstance(value, list | tuple):
        for item in value:
            remember(item)
    elif isinstance(value, str | os.PathLike) and _URL.match(url := os.fsdecode(value)):
        for start, end in _IN_LOCATION.spans(url):
            secret = url[start:end]
            if url[end : end + 1] == "@" and ":" in secret:
                _given.add(f"{secret}@")
                secret = secret.partition(":")[2]
            # A URL parser takes a password with one of these characters apart.
            forms = {secret, unquote(secret), quote(secret), *re.split("[/?#@]", secret)}
            _given.update(form for form in forms if len(form) >= _SHORTEST_SECRET)


def print_traceback() -> None:
    """Like `traceback.print_exc`, for a process whose output goes to a run's logs."""
    print(redact(traceback.format_exc()), end="", file=sys.stderr)


@contextmanager
def redacted_tracebacks() -> Iterator[None]:
    """Keep credentials out of the traceback of any exception that leaves the block."""
    try:
        yield
    except Exception as error:
        if _tells_secret(error):
            raise RuntimeError(redact(f"{type(error).__name__}: {error}")).with_traceback(
                error.__traceback__
            ) from None
        link: BaseException = error
        while cause := link.__cause__ or (None if link.__suppress_context__ else link.__context__):
            if _tells_secret(cause):
                link.__cause__ = None  # This hides the context too.
                break
            link = cause
        raise


def _tells_secret(error: BaseException) -> bool:
    return redact(message := str(error)) != message


def _is_secret(name: str, value: str) -> bool:
    """Whether a variable holds a credential, and not the path of a file that has one."""
    return (
        _is_secret_name(name)
        and len(value.strip()) >= _SHORTEST_SECRET
        and not os.path.exists(value)  # noqa: PTH110  # It takes any text, however long.
    )


@lru_cache(maxsize=1024)
def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", unquote(name)).lower().strip()
    return bool(_SECRET_NAME.search(words))
