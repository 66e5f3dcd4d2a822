"""How a worker's exception becomes the driver's."""

import contextlib
import pickle
import traceback
from collections.abc import Iterator

import cloudpickle

from isotrain.errors import InputError, IsotrainError, StoppedError, WorkerError

# A failure is often met by every worker, and one may still be finishing a checkpoint.
_GRACE_SECONDS = 2.0
_GRACE_SECONDS_AFTER_STOP = 600.0


def as_failure(error: BaseException, who: str) -> IsotrainError:
    """`error` in a form that can be sent to another process."""
    if isinstance(error, IsotrainError):
        with contextlib.suppress(Exception):
            copy: IsotrainError = pickle.loads(cloudpickle.dumps(error))
            return copy
    return WorkerError(f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


@contextlib.contextmanager
def blamed_on(who: str) -> Iterator[None]:
    """Raise what a driver would see if the block had run in another process."""
    try:
        yield
    except IsotrainError:
        raise
    except (Exception, SystemExit) as error:
        raise as_failure(error, who) from error


def grace_seconds(failure: IsotrainError) -> float:
    """How long the other workers get to end by themselves after `failure`."""
    return _GRACE_SECONDS_AFTER_STOP if isinstance(failure, StoppedError) else _GRACE_SECONDS


def first_cause(failures: list[IsotrainError]) -> IsotrainError:
    """The earliest failure, where a stop counts only if nothing else went wrong."""
    return next((f for f in failures if not isinstance(f, StoppedError)), failures[0])


def pickled(work: object) -> bytes:
    try:
        payload: bytes = cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"The work can't be sent to the workers: {error}. "
            "Create such objects inside the function that the workers run."
        ) from error
    return payload
