"""Paste commands that isotrain has printed into a real shell."""

import subprocess
import tempfile
from pathlib import Path

from tests.support.runs import invoke

_RECORDER = """isotrain() { printf '%s\\0' "$@"; printf '\\0'; cat; }\n"""


def paste(line):
    """The shell splits `line`, and isotrain runs in this process, which saves its start-up."""
    shell = ["sh", "-c", _RECORDER + line]
    seen = subprocess.run(shell, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    arguments, _, piped = seen.decode().rpartition("\0\0")
    with tempfile.TemporaryDirectory() as folder:
        (stdin := Path(folder, "stdin")).write_text(piped)
        ended = invoke(*(stdin if word == "/dev/stdin" else word for word in arguments.split("\0")))
    assert ended.exit_code == 0, ended.output
    return ended.stdout
