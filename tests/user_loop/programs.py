"""A function to launch, and what must come of it under every launcher."""

import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import isotrain

ROWS = [{"id": row, "pair": [row, row / 2], "text": f"row {row}"} for row in range(13)]


def count_epochs(epochs):
    """Each epoch adds up every worker's share of the rows. Goes on from the last checkpoint."""
    worker = isotrain.current_worker()
    first = 0
    if checkpoint := worker.latest_checkpoint():
        first = int((checkpoint / f"rank-{worker.rank}" / "epoch").read_text()) + 1
    for epoch in range(first, epochs):
        batches = list(worker.batches("train", 3))
        shares = [None] * worker.world_size
        dist.all_gather_object(shares, [batch["id"].tolist() for batch in batches])
        total = sum(batch["pair"].sum() for batch in batches)
        dist.all_reduce(total)
        worker.report({"epoch": epoch, "rank": worker.rank})
        with tempfile.TemporaryDirectory() as folder:
            own = Path(folder, f"rank-{worker.rank}")
            own.mkdir()
            (own / "epoch").write_text(str(epoch))
            worker.report({"epoch": epoch, "total": total, "shares": shares}, folder)
    print("done on rank", worker.rank)
    return {"first": first, "order": [row["id"] for row in worker.dataset("train")]}


def check_shares(shares, workers):
    assert len(shares) == workers
    assert len({len(batches) for batches in shares}) == 1
    assert all(1 <= len(batch) <= 3 for batches in shares for batch in batches)
    assert sorted(row for batches in shares for batch in batches for row in batch) == [*range(13)]


def check_result(result, *, workers, first, epochs):
    """`result` is a LaunchResult of `count_epochs`, as a dict."""
    assert result["value"] == {"first": first, "order": [*range(13)]}
    assert result["history"][::2] == [{"epoch": epoch, "rank": 0} for epoch in range(epochs)]
    assert [report["total"] for report in result["history"][1::2]] == [117.0] * epochs
    assert result["metrics"] == result["history"][-1]
    check_shares(result["metrics"]["shares"], workers)
    checkpoint = Path(result["checkpoint"])
    assert checkpoint.name == f"checkpoint-{epochs:06}"
    saved = {path.parent.name: path.read_text() for path in checkpoint.glob("*/epoch")}
    assert saved == {f"rank-{rank}": str(epochs - 1) for rank in range(workers)}
    lines = (checkpoint.parents[1] / "history.jsonl").read_text().splitlines()
    assert [*map(json.loads, lines)][: 2 * epochs] == result["history"]


def fail_on_the_last_worker():
    worker = isotrain.current_worker()
    if worker.rank == worker.world_size - 1:
        raise ValueError("row 7 is bad")
    dist.all_reduce(torch.ones(1))
