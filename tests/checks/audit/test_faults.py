"""Each script's one fault is named, and nothing else. Its corrected twin is clean."""

import pytest

from isotrain.checks.audit.messages import as_text

FAULTS = {
    "same_rows.py": "same-rows",
    "same_stream.py": "same-rows",
    "same_order.py": "same-order",
    "same_order_without_loader.py": "same-steps",
    "evaluation_repeats.py": "evaluation-repeats",
    "evaluation_drops.py": "evaluation-drops",
    "evaluation_drops_last_batch.py": "evaluation-drops-last-batch",
    "evaluation_not_combined.py": "evaluation-not-combined",
    "workers_share_draws.py": "workers-share-draws",
    "loader_processes_share_draws.py": "loader-processes-share-draws",
    "loop_shares_draws.py": "loop-shares-draws",
    "same_dropout.py": "same-dropout",
    "start_differs.py": "start-differs",
    "replicas_drift.py": "replicas-drift",
    "gradient_factor.py": "gradient-factor",
    "mean_of_means.py": "gradient-weighting",
    "schedule_races.py": "schedule-changes",
    "accelerate_loop.py gather": "evaluation-repeats",
    "accelerate_loop.py schedule": "schedule-changes",
    "lightning_module.py": "evaluation-repeats",
    "trainer_classifier.py": "gradient-factor",
    "trainer_language_model.py": "gradient-weighting",
}
QUICK = ["same_rows.py", "gradient_factor.py", "mean_of_means.py"]
COMMANDS = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAULTS]
OUT_OF_SIGHT = {"loop_shares_draws.py": ["gradient"], "mean_of_means.py": ["evaluation rows"]}


def not_passed(report):
    return [check for check, found in report.findings.items() if found.verdict != "passed"]


@pytest.mark.parametrize("workers", [2, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("command", COMMANDS)
def test_the_fault_is_named_and_its_twin_is_clean(audit, command, workers):
    faulty = audit(*command.split(), workers=workers)
    assert faulty.faults == [FAULTS[command]], as_text(faulty)
    assert "Fix: " in as_text(faulty)
    if FAULTS[command] == "gradient-factor":
        assert faulty.findings["gradient"].facts["factor"] == pytest.approx(workers, rel=1e-4)

    twin = audit(*command.split(), "--corrected", workers=workers)
    assert twin.faults == [], as_text(twin)
    assert not_passed(twin) == OUT_OF_SIGHT.get(command, []), as_text(twin)


@pytest.mark.slow
def test_a_placeholder_holds_the_global_batch_fixed(audit):
    growing = audit("batch_grows.py", "12")
    assert not_passed(growing) == ["global batch"], as_text(growing)
    assert growing.findings["global batch"].facts == {"one": 12, "many": 24}
    assert "{24/workers}" in as_text(growing)
    assert not_passed(audit("batch_grows.py", "{24/workers}")) == []


@pytest.mark.slow
def test_uneven_weights_are_those_of_the_token_counts(audit, written):
    script = written("""
import torch
from parts import *

rows = [torch.arange(1, 1 + length) + n % 7 for n, length in enumerate([2, 6] * 60)]
own = rows[RANK::WORKERS]
pad = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
torch.manual_seed(0)
model = shared(torch.nn.Sequential(torch.nn.Embedding(30, 8), torch.nn.Linear(8, 30)))
loss = torch.nn.CrossEntropyLoss(ignore_index=0)
train(
    model,
    DataLoader(own, BATCH, collate_fn=pad),
    backward=lambda model, tokens: loss(model(tokens).transpose(1, 2), tokens).backward(),
    set_epoch=lambda *_: None,
    evaluate=lambda *_: None,
)
""")
    facts = audit(script).findings["gradient"].facts
    # Each worker's mean counts for a half, where its tokens are a quarter and three quarters.
    assert (facts["heavy_rank"], facts["heavy"]) == (0, pytest.approx(2, rel=1e-3))
    assert (facts["light_rank"], facts["light"]) == (1, pytest.approx(2 / 3, rel=1e-3))
