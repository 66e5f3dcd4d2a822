"""What a replay says of sound runs, of faulty ones, and of those that it can't judge."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
import torch

import isotrain
from isotrain import InputError
from isotrain.engine import resuming
from isotrain.engine.order import RowOrder
from isotrain.engine.step import Stepper
from isotrain.errors import DivergedError
from isotrain.runs.storage import Folder
from tests.support import families
from tests.support.runs import Run, before_the_job, invoke, rewind
from tests.support.tiny import build, make_rows, word_tokenizer, write_rows

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1"
SAVING = {"dropout": 0.3, "max_steps": 6, "save_steps": 2, "keep_checkpoints": 9}
SAVING |= {"optimizer": "adamw", "learning_rate": 1e-3, "max_grad_norm": 1}


def files_of(run):
    return {path: path.stat().st_mtime_ns for path in [run.folder, *run.folder.rglob("*")]}


def edit_record(run, change):
    record = run.record
    change(record)
    Folder.at(run.folder).write_json("run.json", record)


def faulty_at(step, damage):
    """For `before_the_job`: `damage` changes a weight just before `step`, as a bad device might."""

    def take(self, number, *rest, real=Stepper.take):
        if number == step:
            with torch.no_grad():
                damage(self.strategy.objective.model.classifier.weight)
        return real(self, number, *rest)

    return lambda worker: mock.patch.object(Stepper, "take", take)


def flip_a_low_bit(weight):
    weight.view(torch.int32)[0, 0] ^= 16


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"workers": 2},
        {"workers": 2, "strategy": "fsdp"},
        pytest.param({"workers": 3, "strategy": "fsdp"}, marks=pytest.mark.full),
    ],
)
def test_an_exact_run_replays_to_its_hash_and_is_left_untouched(train, layout):
    run = train("classification", **SAVING, exact=True)
    before = files_of(run)
    result = isotrain.replay(run, 4, **layout)
    assert (result.matches, result.verdict, result.first_step) == (True, "identical", 3)
    assert result.state_hash == run.column("state_hash")[3]
    assert (result.environment, result.notes) == ([], [])
    assert sum(row.loss for row in result.rows) == pytest.approx(run.column("loss")[3])
    assert files_of(run) == before


def test_a_sharded_run_replays_on_one_worker(train):
    run = train("sft", **SAVING, exact=True, workers=2, strategy="fsdp")
    assert isotrain.replay(run, 6).verdict == "identical"


def test_one_flipped_bit_is_traced_to_its_step(train, monkeypatch):
    before_the_job(monkeypatch, faulty_at(3, flip_a_low_bit))
    run = train("classification", **SAVING, exact=True)
    shown = invoke("replay", run.folder, "--step", 4)
    assert shown.exit_code == 1
    assert "Different from step 3: the state's hash is " in shown.stdout
    assert "agree within rounding.\nThe run took that step on 1 worker with ddp" in shown.stdout
    assert "suspect the run's devices" in shown.stdout
    assert isotrain.replay(run, 2).matches
    assert isotrain.replay(run, 6).matches  # Its checkpoint already holds the fault.


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_without_exact_a_fault_beyond_rounding_is_traced_to_its_step(train, monkeypatch, precision):
    before_the_job(monkeypatch, faulty_at(3, lambda weight: weight.mul_(3)))
    run = train("classification", **SAVING, precision=precision)
    assert isotrain.replay(run, 2, workers=2, micro_batch_tokens=20).matches
    result = isotrain.replay(run, 4)
    assert (result.matches, result.verdict, result.first_difference.step) == (False, "different", 3)
    assert (result.step, len(result.rows)) == (4, 7)


def test_another_environment_is_named_and_no_device_is_blamed(train, monkeypatch):
    before_the_job(monkeypatch, faulty_at(1, flip_a_low_bit))
    run = train("classification", max_steps=1, exact=True, threads_per_worker=2)

    def move(record):
        record["layouts"][0]["hardware"] = "Another processor"
        record["layouts"][0]["versions"]["torch"] = "2.0"

    assert isotrain.replay(run, 1).environment == []
    edit_record(run, move)
    shown = invoke("replay", run.folder, "--step", 1, "--threads-per-worker", 1).stdout
    assert "the hardware was Another processor in the run" in shown
    assert f"torch was 2.0 in the run, and is {torch.__version__} here" in shown
    assert "--threads-per-worker was 2 in the run, and is 1 here" in shown
    assert "suspect the run's devices" not in shown


@pytest.mark.parametrize("options", [{}, {"exact": True, "workers": 2}])
def test_the_step_at_which_a_run_diverged_shows_the_row_that_did_it(train, tmp_path, options):
    model, tokenizer = build("bert", 0.1)
    model.get_input_embeddings().weight.data[tokenizer.mask_token_id] = torch.inf
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    rows = make_rows("classification", 28)
    planted = int(RowOrder(28, 7, seed=0).rows_of(3)[4])
    rows[planted]["text"] = "[MASK] w1 w2"
    inputs = {"model": tmp_path / "base", "train_data": write_rows(tmp_path / "rows.jsonl", rows)}
    with pytest.raises(DivergedError):
        train("classification", **inputs, output_dir=tmp_path / "run", **options)
    workers = options.get("workers", 1)
    shown = invoke("replay", tmp_path / "run", "--step", 4, "--workers", workers, "--json")
    found = json.loads(shown.stdout)
    assert (shown.exit_code, found["verdict"], found["step"]) == (0, "diverged", 3)
    assert found["rows"][0]["place"].endswith(f"line {planted + 1}")
    assert [row["loss"] is None for row in found["rows"]] == [True] + [False] * 6
    assert "Step 3 diverges here" in invoke("replay", tmp_path / "run", "--step", 3).stdout


def test_a_divergence_that_does_not_recur_is_no_match(train, tmp_path, monkeypatch):
    before_the_job(monkeypatch, faulty_at(2, lambda weight: weight.fill_(torch.nan)))
    with pytest.raises(DivergedError):
        train("classification", output_dir=tmp_path / "run")
    shown = invoke("replay", tmp_path / "run", "--step", 2)
    assert shown.exit_code == 3
    assert "that did not recur" in shown.stdout


def test_a_damaged_checkpoint_gives_way_to_an_earlier_one_and_then_to_the_start(train, capsys):
    run = train("classification", **SAVING, exact=True)
    file = next(run.checkpoint(4).glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    assert isotrain.replay(run, 5).verdict == "identical"
    shown = capsys.readouterr().err
    assert "step-4 is damaged" in shown
    assert "Taking 3 steps from the checkpoint of step 2." in shown
    shutil.rmtree(run.checkpoint(2))
    assert isotrain.replay(run, 5).verdict == "identical"
    assert "Taking 5 steps from the starting weights" in capsys.readouterr().err


def test_a_checkpoint_that_is_pruned_meanwhile_gives_way_too(train, monkeypatch):
    run = train("classification", **SAVING, exact=True)

    def restore(strategy, checkpoint, real=resuming.restore):
        shutil.rmtree(run.checkpoint(4), ignore_errors=True)
        real(strategy, checkpoint)

    monkeypatch.setattr(resuming, "restore", restore)
    result = isotrain.replay(run, 5)
    assert (result.verdict, result.first_step) == ("identical", 3)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_rank": 2, "lora_dropout": 0.2, "add_tokens": "w99"},
        {"from_scratch": True, "freeze": "*embed*"},
        pytest.param({"lora_rank": 2, "quantize": "nf4"}, marks=pytest.mark.slow),
    ],
    ids=["lora", "frozen", "qlora"],
)
def test_a_run_that_saves_only_some_weights_replays(train, options):
    run = train("sft", **SAVING, **options, exact=True)
    assert [isotrain.replay(run, step).verdict for step in (1, 4)] == ["identical"] * 2


def test_a_fixed_cut_that_a_resume_changed_is_taken_as_it_was_at_each_step(train, tmp_path):
    model = families.build("xlnet", "SequenceClassification", 0.3, pad_token_id=0, num_labels=3)
    for part in (model, word_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    options = SAVING | {"model": tmp_path / "base", "max_steps": 4, "min_micro_batches": 1}
    run = rewind(train("classification", **options), 2)
    train("classification", **options, output_dir=run.folder, micro_batch_tokens=8)
    shutil.rmtree(run.checkpoint(2))
    assert isotrain.replay(run, 4).matches
    with pytest.raises(InputError, match="Drop --micro-batch-tokens"):
        isotrain.replay(run, 4, micro_batch_tokens=64)


def test_a_run_of_the_first_release_replays(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    assert [isotrain.replay("run", step).verdict for step in (3, 6)] == [
        "equal within rounding"
    ] * 2


def test_the_other_masks_of_an_earlier_release_are_not_called_a_fault(train):
    with mock.patch("isotrain.engine.step.derive", return_value=1):
        run = train("classification", 0.3, max_steps=2)
    edit_record(run, lambda record: record["recipe"].update(numerics_version=1))
    shown = invoke("replay", run.folder, "--step", 2)
    assert shown.exit_code == 3
    assert "Not comparable from step 1" in shown.stdout
    assert "no sign of a fault" in shown.stdout
    assert "the numerics version was 1 in the run" in shown.stdout


def test_moved_inputs_can_be_named_and_changed_ones_are_refused(train, tiny, tmp_path):
    rows = make_rows("classification", 9)
    data, held_out = (write_rows(tmp_path / name, rows) for name in ("a.jsonl", "held-out.jsonl"))
    base = shutil.copytree(tiny.model("bert"), tmp_path / "base")
    options = {"model": base, "train_data": data, "eval_data": held_out, "best_metric": "accuracy"}
    run = train("classification", **options, max_steps=2)
    held_out.unlink()
    moved = {"train_data": data.rename(tmp_path / "b.jsonl"), "model": base.rename(tmp_path / "m")}
    for name in moved:
        with pytest.raises(InputError, match="--model and --train-data if they have moved"):
            isotrain.replay(run, 2, **{name: moved[name]})
    result = isotrain.replay(run, 2, **moved)
    assert result.matches
    assert "b.jsonl, line" in result.rows[0].place
    with pytest.raises(InputError, match="is not the model that the run had"):
        isotrain.replay(run, 2, **moved | {"model": tiny.model("bert", 0.3)})
    write_rows(moved["train_data"], [rows[0] | {"label": "top"}, *rows[1:]])
    with pytest.raises(InputError, match="doesn't give the rows that the run had"):
        isotrain.replay(run, 2, **moved)


def test_a_urls_credential_must_be_given_again_and_is_not_shown(train, tiny):
    data, secret = tiny.data("classification"), "a-made-up-token"
    handler = partial(SimpleHTTPRequestHandler, directory=data.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:{secret}@127.0.0.1:{server.server_port}/{data.name}"
        try:
            run = train("classification", train_data=url, max_steps=1)
            refused = invoke("replay", run.folder, "--step", 1)
            shown = invoke("replay", run.folder, "--step", 1, "--train-data", url)
        finally:
            server.shutdown()
    assert (refused.exit_code, shown.exit_code) == (2, 0)
    assert "if a URL needs its credentials" in refused.stderr
    assert f"{data.name}, line " in shown.stdout
    assert secret not in shown.stdout


def test_rows_from_python_must_be_given_again(train):
    rows = make_rows("classification", 9)
    run = train("classification", train_data=rows, max_steps=1)
    with pytest.raises(InputError, match="Give the same rows as train_data"):
        isotrain.replay(run, 1)
    assert isotrain.replay(run, 1, train_data=rows).matches


def test_a_step_or_a_folder_that_cant_be_replayed_is_refused(train, tmp_path):
    run = train("sft", max_steps=4, save_steps=2, lora_rank=2)
    adapter = shutil.copytree(run.folder / "adapter", tmp_path / "adapter")

    def refusal(folder, *words):
        shown = invoke("replay", folder, *words)
        assert (shown.exit_code, shown.stdout) == (2, "")
        return shown.stderr

    assert "--step is required" in refusal(run.folder)
    assert "--step can't be '0'" in refusal(run.folder, "--step", 0)
    assert "--step is 5, and the run has 4 steps" in refusal(run.folder, "--step", 5)
    for part in (run.folder / "adapter", run.checkpoint(2)):
        assert f"Name the run: {run.folder}\n" in refusal(part, "--step", 1)
    assert "an adapter holds no steps" in refusal(adapter, "--step", 1)
    (run.folder / "metrics.jsonl").write_text(json.dumps(run.lines[0]) + '\n{"step": 2, "lo')
    assert "has no line for step 2. Restore" in refusal(run.folder, "--step", 2)
    assert "not logged step 2 yet" in refusal(rewind(run, 0).folder, "--step", 2)


def test_a_run_of_the_users_own_model_is_refused(tmp_path):
    isotrain.train(
        model=lambda: torch.nn.Linear(1, 1),
        train_data=torch.ones(4, 1),
        loss=lambda model, batch: (model(batch).sum(), len(batch)),
        output_dir=tmp_path / "run",
    )
    with pytest.raises(InputError, match="from your own code"):
        isotrain.replay(Run(tmp_path / "run"), 1)


@pytest.mark.parametrize("first", [{}, {"min_micro_batches": 4}])
def test_a_step_from_before_a_resume_with_another_cut_is_taken_with_its_own(train, first):
    options = train.options("classification", exact=True, **SAVING)
    rewind(train("classification", **options | first), 4)
    run = train("classification", **options | {"min_micro_batches": 1})
    assert [isotrain.replay(run, step).verdict for step in (4, 6)] == ["identical"] * 2


def test_a_later_change_of_the_cut_does_not_excuse_a_fault_in_an_exact_run(train, monkeypatch):
    options = train.options("classification", exact=True, **SAVING)
    before_the_job(monkeypatch, faulty_at(3, flip_a_low_bit))
    rewind(train("classification", **options), 4)
    run = train("classification", **options | {"micro_batch_tokens": 20})
    result = isotrain.replay(run, 4)
    assert (result.verdict, result.first_difference.step) == ("different", 3)
