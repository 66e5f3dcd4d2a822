"""Correct scripts of unusual shapes raise no alarm, and what can't be seen doesn't pass."""

import pytest

from isotrain.checks.audit.messages import as_text

pytestmark = pytest.mark.slow


def reasons(report, verdict):
    assert report.faults == [], as_text(report)
    return {check: f.reason for check, f in report.findings.items() if f.verdict == verdict}


def test_one_epoch_without_evaluation_leaves_those_unchecked(audit, written):
    report = audit(written("from parts import *\ntrain(epochs=1, evaluate=lambda *_: None)"))
    assert reasons(report, "not checked") == {
        "epoch order": "one-epoch",
        "evaluation rows": "no-evaluation",
    }


def test_an_endless_script_is_stopped_even_if_only_one_worker_evaluates(audit, written):
    script = written("""
from parts import *

def on_first_worker(model, _):
    if RANK == 0:
        model(points(23, seed=1).tensors[0])

train(epochs=10**9, evaluate=on_first_worker)
""")
    report = audit(script)
    assert reasons(report, "not checked") == {}
    assert reasons(report, "passed")["evaluation rows"] == "whole-evaluation"


def test_duplicates_in_the_data_and_an_unseeded_model_are_no_fault(audit, written):
    script = written("""
from parts import *

rows = Subset(points(5), [n % 5 for n in range(240)])
train(shared(nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 2))), share_of(rows))
""")
    assert reasons(audit(script), "not checked") == {}


def test_a_loss_divided_by_a_fixed_batch_size_needs_the_placeholder(audit, written):
    script = written("""
from parts import *

def summed(model, batch):
    (functional.cross_entropy(model(batch[0]), batch[1], reduction="sum") / size).backward()

join()
size, rows = int(sys.argv[1]), points(240)
train(loader=DataLoader(rows, size, sampler=DistributedSampler(rows)), backward=summed)
""")
    growing = audit(script, "6")
    assert growing.faults == ["batch-changes"]
    assert growing.findings["gradient"].reason == "batch-not-fixed"
    assert reasons(audit(script, "{12/workers}"), "not checked") == {}


def test_a_loss_that_mixes_rows_is_not_blamed_on_token_counts(audit, written):
    script = written("""
from parts import *

def contrastive(model, batch):
    vectors = model(batch[0])
    functional.cross_entropy(vectors @ vectors.T, torch.arange(len(vectors))).backward()

train(backward=contrastive)
""")
    assert reasons(audit(script), "not checked") == {"gradient": "gradient-unexplained"}


def test_padding_that_is_cut_off_outside_torch_is_not_called_a_fault(audit, written):
    script = written("""
from parts import *

def gathered(model, loader):
    shares = [None] * WORKERS
    dist.all_gather_object(shares, [row for x, _ in loader for row in model(x).tolist()])
    return [row for rows in zip(*shares) for row in rows][:23]

train(evaluation_loader=share_of(points(23, seed=1)), evaluate=gathered)
""")
    assert reasons(audit(script), "not checked") == {"evaluation rows": "padding-unseen"}


def test_checkpointed_attention_in_bfloat16_passes(audit, written):
    script = written("""
from parts import *
from torch.utils.checkpoint import checkpoint

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(6, 2, 16, 0.3, batch_first=True)
        self.recurrent = nn.GRU(6, 2, 2, dropout=0.3, batch_first=True)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = checkpoint(self.layer, torch.stack([x, -x], 1), use_reentrant=False)
        return self.recurrent(x.float())[0][:, -1]

torch.manual_seed(0)
train(shared(Model()))
""")
    assert reasons(audit(script), "not checked") == {}


def test_sharded_weights_leave_replicas_and_gradient_unchecked(audit, written):
    script = written("""
from parts import *
from torch.distributed.fsdp import fully_shard

join()
mesh = dist.device_mesh.init_device_mesh("cpu", (WORKERS,))
train(fully_shard(network(), mesh=mesh), evaluation_loader=share_of(points(24, seed=1)))
""")
    unchecked = ["starting weights", "replica drift", "gradient"]
    assert reasons(audit(script), "not checked") == dict.fromkeys(unchecked, "sharded")


@pytest.mark.full
def test_loader_processes_that_are_spawned_as_on_macos_are_watched(audit, written):
    script = written("""
import random
from parts import *

def seed_alike(_):
    random.seed(RANK)

def noise():
    return random.random()

if __name__ == "__main__":
    options = {"multiprocessing_context": "spawn", "persistent_workers": True}
    train(loader=share_of(Noisy(noise), num_workers=2, worker_init_fn=seed_alike, **options))
""")
    report = audit(script)
    assert report.faults == ["loader-processes-share-draws"]
    assert report.findings["gradient"].verdict == "passed"


def test_a_script_that_needs_every_prediction_gets_a_whole_evaluation(audit, written):
    script = written("""
from parts import *

def every_row(model, loader):
    assert len(torch.cat([model(x) for x, _ in loader])) == 300

train(evaluation_loader=DataLoader(points(300, seed=1), 5), evaluate=every_row)
""")
    assert reasons(audit(script), "passed")["evaluation rows"] == "whole-evaluation"


def test_a_second_look_at_a_training_batch_is_no_evaluation(audit, written):
    script = written("""
from parts import *

def with_accuracy(model, batch):
    backward(model, batch)
    with torch.no_grad():
        model.module(batch[0])

train(backward=with_accuracy)
""")
    assert reasons(audit(script), "passed")["evaluation rows"] == "each-row-once"


def test_sequence_first_input_is_not_taken_for_a_changed_batch(audit, written):
    script = written("""
from parts import *

def flattened(model, batch):
    functional.cross_entropy(model(batch[0][None])[0], batch[1]).backward()

train(backward=flattened)
""")
    assert reasons(audit(script), "not checked")["global batch"] == "rows-unseen"


def test_a_generator_in_another_module_of_the_users_is_watched(audit, written):
    script = written("""
import augment
from parts import *

train(loader=share_of(Noisy(augment.noise)))
""")
    script.with_name("augment.py").write_text(
        "import numpy\nrng = numpy.random.default_rng(0)\nnoise = lambda: rng.random()"
    )
    assert audit(script).faults == ["workers-share-draws"]
