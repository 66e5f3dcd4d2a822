"""What a stock script has already done by the time that it makes its Trainer."""

import torch
from transformers import TrainingArguments

from isotrain.integrations.steps import require_world_size
from isotrain.user_loop.current import current_worker

UNSEEDED = (
    "Random numbers were drawn before any seed was set, so new weights, such as a classifier's "
    "head or LoRA's, differ in every run. To get the same model each time, call "
    "transformers.set_seed before you build the model, or use model_init."
)
_SEED_AT_IMPORT = torch.initial_seed()


def drew_without_seed() -> bool:
    """Whether torch has drawn from the random 64-bit seed with which each process starts."""
    seed = torch.initial_seed()
    if seed != _SEED_AT_IMPORT or seed < 2**32:
        return False
    return not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())


def join_workers(args: TrainingArguments) -> None:
    """Arguments count the workers when they are made, and on a CPU they miss torchrun's."""
    worker = current_worker()
    if args.world_size != worker.world_size:
        del args._setup_devices  # A cached property, which now runs again.
        args.device  # noqa: B018
    require_world_size(
        args.world_size,
        worker.world_size,
        "Make the TrainingArguments inside the worker, and on CPU give them use_cpu=True.",
    )
