"""Compare embedding with sentence-transformers' cached loss, and a large step with a small."""

from dataclasses import replace
from importlib.util import find_spec

from benchmarks.speed.bench import Bench
from benchmarks.speed.figures import ratios, spread
from benchmarks.speed.running import OURS, PEERS, FailedError, Program


def against_sentence_transformers(bench: Bench) -> None:
    work = bench.works["embedding"]
    if not find_spec("sentence_transformers"):
        raise FailedError("It needs sentence-transformers, which `make setup` installs.")
    bench.require_data(work)
    print(f"{work.title}, with {work.steps} timed steps.\n")
    request = bench.request(work) | {"steps_only": True}
    programs = {"isotrain": Program(OURS, request)}
    for size in (work.batch // passes for passes in work.passes):
        trial = {"mini_batch_size": size, "cudnn_attention": False}
        programs[f"Cached loss, in parts of {size} texts"] = Program(PEERS, request, [trial])
    ours, *_ = results = bench.compare([*programs.values()], work.rounds)
    print("| Program | Tokens per second | isotrain's lead | Peak MiB |\n|---|--:|--:|--:|")
    for name, own in zip(programs, results, strict=True):
        rates, peaks = [each.rate for each in own], [each.peak_mib for each in own]
        print(f"| {name} | {spread(rates)} | {ratios(ours, own)} | {spread(peaks)} |")


def memory_by_batch(bench: Bench) -> None:
    """Two steps each, so that the second runs beside the optimiser's state."""
    work, sizes = bench.works["embedding"], (32, 512)
    bench.require_data(work)
    requests = [bench.request(replace(work, batch=size, warm_up=1), steps=1) for size in sizes]
    small, large = bench.compare([Program(OURS, r | {"steps_only": True}) for r in requests], 1)
    for size, own in zip(sizes, (small, large), strict=True):
        print(f"A batch of {size} peaks at {spread([each.peak_mib for each in own])} MiB.")
    print(f"The ratio is {ratios(large, small, 'peak_mib')}.")
