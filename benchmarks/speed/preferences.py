"""Compare isotrain's dpo with TRL's DPOTrainer, over one epoch and the reference model's work."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import transformers

from benchmarks.speed.bench import Bench
from benchmarks.speed.figures import ratios, spread
from benchmarks.speed.peers import plain_prompt
from benchmarks.speed.running import OURS, PEERS, FailedError, Program
from benchmarks.speed.works import Work


def against_trl(bench: Bench) -> None:
    work = bench.works["dpo"]
    if not find_spec("trl"):
        raise FailedError("It needs TRL. Install it with `pip install -c constraints.txt trl`.")
    bench.require_data(work)
    print(f"{work.title}. A round times the reference and {work.steps} steps, with no warm-up.")
    request, lines = _request(bench, work), []
    for rivals in _groups(bench, work, request):
        ours, *others = bench.compare([Program(OURS, request), *rivals.values()], work.rounds)
        totals = {sum(measured.tokens) for own in (ours, *others) for measured in own}
        if 0 in totals:
            raise FailedError(f"There is too little memory for one of: {'; '.join(rivals)}.")
        if max(totals) > 1.01 * min(totals):
            raise FailedError(f"The programs trained on different numbers of tokens: {totals}")
        for name, own in zip(["isotrain", *rivals], [ours, *others], strict=True):
            cells = [
                name,
                spread([measured.rate for measured in own]),
                ratios(ours, own),
                spread([measured.peak_mib for measured in own]),
                ratios(ours, own, "peak_mib"),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    print(f"An epoch has {max(totals):,} tokens, counting each prompt twice. Each program took")
    print("turns with the plain isotrain above it, and the ratios are that isotrain's to its own.")
    print("\n| Program | Tokens per second | Speed ratio | Peak MiB | Memory ratio |")
    print("|---|--:|--:|--:|--:|", *lines, sep="\n")


def _groups(bench: Bench, work: Work, request: dict[str, Any]) -> list[dict[str, Program]]:
    """The programs of a group take turns with isotrain. More would not fit in memory together."""

    def trl(passes: int, *, precompute: bool = True, checkpointing: bool = False) -> Program:
        settings = {
            "precompute_ref_log_probs": precompute,
            "activation_checkpointing": checkpointing,
            # On a CPU, rounding the widths up only adds padding.
            "pad_to_multiple_of": None if bench.device == "cpu" else "auto",
        }
        return Program(
            PEERS, request, [{"passes": passes, "cudnn_attention": False, "trl": settings}]
        )

    best, *other_passes = work.passes
    saving = [{"options": {"gradient_checkpointing": True}}]
    groups = [
        {
            "TRL, precomputed": trl(best),
            "TRL, precomputed and checkpointed": trl(best, checkpointing=True),
        },
        {
            "isotrain, checkpointed": Program(OURS, request, saving),
            "TRL, checkpointed (its default)": trl(best, precompute=False, checkpointing=True),
        },
    ]
    if bench.all_peers:
        groups.append({"TRL, with neither": trl(best, precompute=False)})
        groups += [{f"TRL, precomputed, {count} pass(es)": trl(count)} for count in other_passes]
    if bench.all_peers and bench.device == "cpu":
        groups.append({"TRL, precomputed, 2 processes": replace(trl(best), processes=2)})
    return groups


def _request(bench: Bench, work: Work) -> dict[str, Any]:
    """Both sides skip a pair whose prompt leaves no room to answer, so none is given to them."""
    model, count = bench.model(work), work.steps * work.batch
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = [
        row
        for row in bench.rows(work, 4 * count)
        if len(tokenizer.encode(plain_prompt(row), verbose=False)) < 0.8 * work.max_length
    ]
    request = bench.request(work) | {"steps_only": True, "warm_up": 1}
    request["options"] |= {"train_data": bench.write(rows[:count]), "max_steps": work.steps}
    return request
