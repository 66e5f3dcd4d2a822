"""Count how often tokens are written, in this process and in those that Ray starts."""

import os
import sys

RECORD = "TOKENISING_RECORD"


def install():
    """Ray calls this in each process, as the runtime environment's `worker_process_setup_hook`."""
    _note(f"hooked {os.getpid()}")  # Importing this module has added the hook.


def _audit(event, arguments):
    writes = event == "open" and isinstance(arguments[1], str) and "w" in arguments[1]
    if writes and str(arguments[0]).endswith("/input_ids.values"):
        copied = "/shared/" in str(arguments[0])
        _note(f"{'copied' if copied else 'tokenised'} {os.getpid()}")


def _note(line):
    if RECORD in os.environ:
        with open(os.environ[RECORD], "a") as file:  # noqa: PTH123
            print(line, file=file)


def processes(record, what):
    """The id of the process behind each time that `what` happened."""
    lines = (line.split() for line in record.read_text().splitlines())
    return [int(pid) for kind, pid in lines if kind == what]


sys.addaudithook(_audit)
