"""Turn any exception into an error that says where it happened and can cross processes."""

import contextlib
import pickle
import traceback
from collections.abc import Iterator

import cloudpickle

from isotrain.errors import IsotrainError, WorkerError


def as_failure(error: BaseException, who: str) -> IsotrainError:
    """Return `error` if it is a picklable IsotrainError, or a WorkerError with its traceback."""
    if isinstance(error, IsotrainError):
        with contextlib.suppress(Exception):
            copy: IsotrainError = pickle.loads(cloudpickle.dumps(error))
            return copy
    return WorkerError(f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


@contextlib.contextmanager
def error_context(who: str) -> Iterator[None]:
    """Re-raise any exception but an IsotrainError as a WorkerError that names `who`."""
    try:
        yield
    except IsotrainError:
        raise
    except (Exception, SystemExit) as error:
        raise as_failure(error, who) from error
