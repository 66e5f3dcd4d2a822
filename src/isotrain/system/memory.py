"""Turn an out-of-memory error into a message that says which options to change."""

from collections.abc import Iterator
from contextlib import contextmanager

from isotrain.errors import RunError

TRAINING_ADVICE = (
    "To use less memory, lower --micro-batch-tokens or --max-length, add "
    "--gradient-checkpointing or --lora-rank, or shard over several devices with --strategy fsdp "
    "or zero3."
)
INFERENCE_ADVICE = (
    "To use less memory, lower --micro-batch-tokens or --workers, or add --precision bf16."
)
# torch raises OutOfMemoryError only on CUDA. On the CPU it raises a plain RuntimeError.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


@contextmanager
def out_of_memory_explained(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS):
            detail = f" ({str(error).splitlines()[0][:200]})" if str(error) else ""
            raise RunError(f"A worker ran out of memory{detail}. {advice}") from error
        raise
