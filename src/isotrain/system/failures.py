"""Turn any exception into an error that says where it happened and can cross processes."""

import contextlib
import pickle
import traceback
from collections.abc import Iterator

import cloudpickle

from isotrain.errors import IsotrainError, WorkerError


def as_failure(error: BaseException, who: str) -> IsotrainError:
    """`error` in a form that can be sent to another process."""
    if isinstance(error, IsotrainError):
        with contextlib.suppress(Exception):
            copy: IsotrainError = pickle.loads(cloudpickle.dumps(error))
            return copy
    return WorkerError(f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


@contextlib.contextmanager
def error_context(who: str) -> Iterator[None]:
    """Raise any exception from the block as a WorkerError that names `who`, with its traceback."""
    try:
        yield
    except IsotrainError:
        raise
    except (Exception, SystemExit) as error:
        raise as_failure(error, who) from error
