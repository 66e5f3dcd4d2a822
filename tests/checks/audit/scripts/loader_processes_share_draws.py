"""Each loader process gets a copy of the dataset's generator."""

import numpy as np
from parts import CORRECTED, RANK, Noisy, share_of, train
from torch.utils.data import get_worker_info


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(RANK)

    def __call__(self):
        return self.generator.random()


def seed_process(_number):
    process = get_worker_info()
    process.dataset.noise.generator = np.random.default_rng(process.seed)


if __name__ == "__main__":
    options = {"num_workers": 2, "worker_init_fn": seed_process if CORRECTED else None}
    train(loader=share_of(Noisy(Noise()), persistent_workers=CORRECTED, **options))
