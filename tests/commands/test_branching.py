import shutil

import pytest
import torch
import transformers
from torch import nn

import isotrain
from isotrain.checks.compare import compare
from isotrain.commands.branching import inherited_options
from isotrain.config.commands import TrainOptions
from isotrain.errors import InputError
from isotrain.runs.storage import Folder
from tests.support.runs import Run, flags, invoke, largest_difference, rewind
from tests.support.tiny import make_rows, write_rows

ADAM = {"optimizer": "adamw", "learning_rate": 3e-3, "warmup_steps": 2, "dropout": 0.1}
KEPT = {"save_steps": 2, "keep_checkpoints": 9}
LOGGED = ("step", "loss", "learning_rate", "tokens", "tokens_seen", "tokens_by_source")


def branch(parent, folder, **options):
    return Run(folder, isotrain.train(branch_from=parent, output_dir=folder, **options))


def logged(run, after=0):
    lines = [line for line in run.lines if "loss" in line and line["step"] > after]
    return [[line.get(name) for name in LOGGED] for line in lines]


@pytest.fixture
def two_sources(tmp_path):
    return [
        write_rows(tmp_path / f"{name}.jsonl", make_rows("causal-lm", count, seed=count))
        for name, count in (("a", 30), ("b", 8))
    ]


@pytest.mark.parametrize("mixed", [False, True])
def test_an_annealed_branch_is_the_run_that_was_planned_so(train, two_sources, tmp_path, mixed):
    data = {"train_data": None, "mix": dict(zip(two_sources, [0.7, 0.3], strict=True))}
    options = ADAM | (data if mixed else {})
    parent = train("causal-lm", **options, **KEPT, max_steps=6, lr_scheduler="constant")
    anneal = {"max_steps": 9, "lr_scheduler": "wsd", "decay_steps": 4, "min_learning_rate": 1e-4}
    planned = train("causal-lm", **options, **anneal)

    words = flags(anneal | {"branch_from": parent.checkpoint(4), "output_dir": tmp_path / "new"})
    shown, annealed = invoke("train", *words, "--threads-per-worker", 1), Run(tmp_path / "new")
    assert "planned from the start" not in shown.stderr
    assert logged(annealed) == logged(planned, after=4)
    assert annealed.model_bytes == planned.model_bytes
    found = compare(Folder.at(annealed), Folder.at(planned))
    assert (found.verdict, found.steps) == ("identical", 5)


@pytest.mark.parametrize(
    "changes", [{}, {"lora_rank": 2}, {"freeze": "*embeddings*"}], ids=["whole", "lora", "frozen"]
)
def test_a_finished_run_gets_one_more_epoch(train, tmp_path, changes):
    options = ADAM | changes | {"lr_scheduler": "constant", "eval_fraction": 0.2}
    parent = train("classification", **options, epochs=1)
    with pytest.raises(InputError, match=r"no step left.*--epochs 2"):
        branch(parent.folder, tmp_path / "more")
    more = branch(parent.folder, tmp_path / "more", epochs=2, threads_per_worker=1)
    planned = train("classification", **options, epochs=2)
    assert more.model_bytes == planned.model_bytes
    assert more.column("eval_loss") == planned.column("eval_loss")[1:]


def test_a_schedule_that_disagrees_so_far_is_followed_with_a_notice(train, tmp_path, capsys):
    parent = train("causal-lm", max_steps=4)
    more = branch(parent.folder, tmp_path / "more", max_steps=8)
    assert "The rate goes from 0.0125 to 0.025." in capsys.readouterr().err
    assert more.column("learning_rate") == pytest.approx([0.025, 0.01875, 0.0125, 0.00625])


def test_a_branch_of_the_same_length_goes_on_with_the_default_decay(train, tmp_path):
    parent = train("causal-lm", max_steps=21, lr_scheduler="wsd", save_steps=19)
    same = branch(parent.checkpoint(19), tmp_path / "same", threads_per_worker=1)
    assert logged(same) == logged(parent, after=19)


def test_other_settings_are_named_and_later_branches_know_of_them(train, tmp_path, capsys):
    parent = train("causal-lm", epochs=1, global_batch_size=20, lr_scheduler="constant")
    other = branch(parent.folder, tmp_path / "other", global_batch_size=37)
    shown = capsys.readouterr().err
    assert "planned from the start: --global-batch-size was 20, now 37." in shown
    assert "--epochs 1 counts from step 2" in shown
    assert other.column("epoch") == [1]
    branch(other.folder, tmp_path / "later", epochs=2)
    assert "The steps up to 2 had other rates or settings" in capsys.readouterr().err


def test_a_branch_says_if_the_parents_model_is_from_an_earlier_step(train, tiny, tmp_path, capsys):
    options = {"eval_data": tiny.data("causal-lm", 3), "eval_steps": 1, "early_stopping": 1}
    parent = train("causal-lm", **options, learning_rate=0, max_steps=3)
    branch(parent.folder, tmp_path / "more")
    assert f"give --branch-from {parent.checkpoint(1)}." in capsys.readouterr().err
    given = {"branch_from": parent.folder, "eval_split": "test"}
    assert inherited_options(TrainOptions, given)["eval_data"] == str(options["eval_data"])


def test_a_refused_resume_offers_a_branch_if_one_would_do(train):
    parent = train("causal-lm", max_steps=1)
    with pytest.raises(InputError, match=f"also give --branch-from {parent.folder};"):
        train("causal-lm", max_steps=2, output_dir=parent.folder)
    with pytest.raises(InputError, match="--seed was 0, now 1") as refusal:
        train("causal-lm", max_steps=2, seed=1, output_dir=parent.folder)
    assert "--branch-from" not in str(refusal.value)


def test_a_branch_replays_from_a_parent_that_has_moved(train, tmp_path):
    parent = train("causal-lm", max_steps=1)
    more = branch(parent.folder, tmp_path / "more", max_steps=2)
    moved = parent.folder.rename(tmp_path / "moved")
    assert isotrain.replay(more.folder, step=2, branch_from=moved).matches


def test_data_with_a_token_that_has_no_embedding_is_refused(train, tiny, tmp_path):
    model = shutil.copytree(tiny.model("gpt2"), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["zzz"])
    tokenizer.save_pretrained(model)
    parent = train("causal-lm", model=model, max_steps=1)
    with pytest.raises(InputError, match="the token 'zzz', for which the model has no embedding"):
        branch(parent.folder, tmp_path / "new", max_steps=2, train_data=["w1 zzz w2"])


def test_each_source_keeps_its_place_through_other_mixtures(train, two_sources, tmp_path):
    def rows_of(run, name):
        rows = (isotrain.replay(run.folder, step=step).rows for step in run.steps)
        return [row.place for step in rows for row in step if f"{name}.jsonl" in row.place]

    a, b = (
        write_rows(tmp_path / f"{name}.jsonl", make_rows("sft", 12, seed))
        for seed, name in enumerate("xy")
    )
    first = train("sft", train_data=a, global_batch_size=4, max_steps=1)
    second = branch(first.folder, tmp_path / "2", mix={b: 1, a: 1}, max_steps=2)
    third = branch(second.folder, tmp_path / "3", train_data=b, max_steps=3)
    last = branch(third.folder, tmp_path / "4", mix={a: 1, b: 1}, max_steps=4, global_batch_size=12)
    assert [run.steps for run in (second, third, last)] == [[2], [3], [4]]
    for name in "xy":  # Together, the four runs take each row of each source once.
        places = [place for run in (first, second, third, last) for place in rows_of(run, name)]
        assert len(places) == len(set(places)) == 12


def test_a_budget_counts_the_tokens_of_the_parent(train, tmp_path):
    parent = train("sft", max_steps=3, lr_scheduler="constant")
    longer = branch(parent.folder, tmp_path / "longer", max_tokens=1500, threads_per_worker=1)
    planned = train("sft", max_tokens=1500, lr_scheduler="constant")
    assert logged(longer) == logged(planned, after=3)


def test_a_branch_resumes_without_its_parent(train, two_sources, tmp_path):
    parent = train("causal-lm", **ADAM, train_data=two_sources[0], max_steps=2)
    options = KEPT | {"max_steps": 7, "mix": dict.fromkeys(two_sources, 1)}
    whole = branch(parent.folder, tmp_path / "whole", **options)
    broken = rewind(branch(parent.folder, tmp_path / "broken", **options), 4)
    shutil.rmtree(parent.folder)
    with pytest.raises(InputError, match="--max-steps was 7, now 8"):
        branch(parent.folder, broken.folder, **options | {"max_steps": 8})
    branch(parent.folder, broken.folder, **options)
    assert logged(broken) == logged(whole)
    assert broken.model_bytes == whole.model_bytes
    assert not branch(parent.folder, broken.folder, **options).result.trained
    with pytest.raises(InputError, match=r"step-2, which it starts from, is gone"):
        isotrain.replay(broken.folder, step=3)


def test_the_reading_options_are_inherited(train, tmp_path):
    (file := tmp_path / "text.txt").write_text("w1 w2 w3\nw4 w5\n" * 40)
    options = {"train_data": file, "text_unit": "file", "lr_scheduler": "constant"}
    parent = train("causal-lm", **options, max_steps=2)
    more = branch(parent.folder, tmp_path / "more", max_steps=4, threads_per_worker=1)
    assert more.model_bytes == train("causal-lm", **options, max_steps=4).model_bytes


def test_what_would_change_the_meaning_of_the_state_is_refused(train, tiny, tmp_path):
    parent = train("classification", max_steps=2)
    rows = [row | {"label": f"{row['label']}!"} for row in make_rows("classification", 37)]
    for changes, message in [
        ({"optimizer": "adamw"}, "--optimizer was sgd, now adamw"),
        ({"lora_rank": 2}, "--lora-rank was not set, now 2"),
        ({"seed": 1}, "--seed was 0, now 1"),
        ({"model": tiny.model("bert", 0.1)}, "--model was"),
        ({"train_data": write_rows(tmp_path / "other.jsonl", rows)}, "other labels|head_ids"),
    ]:
        with pytest.raises(InputError, match=message):
            branch(parent.folder, tmp_path / "new", max_steps=4, **changes)
    assert not (tmp_path / "new").exists()
    with pytest.raises(InputError, match="holds a run already"):
        branch(parent.folder, parent.folder, max_steps=4)
    with pytest.raises(InputError, match=r"There is no checkpoint .* The run has: step-2"):
        branch(parent.checkpoint(1), tmp_path / "new", max_steps=4)
    with pytest.raises(InputError, match="give it as --model"):
        branch(parent.model, tmp_path / "new", max_steps=4)


def test_a_model_of_your_own_branches(tmp_path):
    rows = torch.utils.data.TensorDataset(torch.randn(20, 3), torch.randn(20, 1))
    code = {
        "model": lambda: nn.Linear(3, 1),
        "loss": lambda model, batch: ((model(batch[0]) - batch[1]).square().sum(), len(batch[1])),
        "train_data": rows,
    }
    settings = {"global_batch_size": 8, "lr_scheduler": "constant", "adam_betas": (0.8, 0.9)}
    for name, epochs in (("parent", 1), ("planned", 2)):
        isotrain.train(**code, **settings, epochs=epochs, output_dir=tmp_path / name)
    more = branch(tmp_path / "parent", tmp_path / "more", **code, epochs=2)
    assert more.model_bytes == Run(tmp_path / "planned").model_bytes
    with pytest.raises(InputError, match="a model from your own code"):
        branch(tmp_path / "parent", tmp_path / "other", epochs=2)


@pytest.mark.slow
def test_a_branch_may_have_another_layout(train, tmp_path):
    options = {"dropout": 0.1, "lr_scheduler": "constant"}
    parent = train("causal-lm", **options, max_steps=3, workers=3)
    more = branch(parent.folder, tmp_path / "more", max_steps=6, workers=2, strategy="fsdp")
    planned = train("causal-lm", **options, max_steps=6)
    assert largest_difference(more.weights, planned.weights) <= 1e-5
    assert compare(Folder.at(planned), Folder.at(more)).first_difference is None
