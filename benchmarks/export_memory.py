"""Measure the memory that `isotrain export` takes, against the size of what it writes. Linux only.

    python -m benchmarks.export_memory RUN [--dtype bf16] [--adapter-only]

It counts anonymous memory, which the kernel cannot reclaim, and not the pages of mapped files.
"""

import argparse
import re
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from isotrain.system.scratch import scratch_folder


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def anonymous_memory():
    """Yields the bytes in use at the `start`, and their `peak`, sampled every millisecond."""
    used, done = SimpleNamespace(start=anonymous_bytes(), peak=0), threading.Event()

    def sample():
        while not done.wait(0.001):
            used.peak = max(used.peak, anonymous_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield used
    finally:
        done.set()
        sampler.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--dtype")
    parser.add_argument("--adapter-only", action="store_true")
    options = vars(parser.parse_args())
    import isotrain.models.lora  # The libraries' own memory is reported apart.

    with scratch_folder() as scratch, anonymous_memory() as used:
        isotrain.export(options.pop("run"), scratch / "export", quiet=True, **options)
        written = sum(path.stat().st_size for path in scratch.glob("export/*.safetensors"))
    sizes = {"Weights written": written, "Peak": used.peak, "Of which imports": used.start}
    for name, size in sizes.items():
        print(f"{name}: {size / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
