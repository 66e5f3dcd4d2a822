import json
import math
import random
import shutil

import peft
import pytest
import torch
import transformers
from sklearn.metrics import f1_score

import isotrain
from isotrain.workloads.text.tasks.multi_label import choose_thresholds
from tests.support.promise import assert_one_model_through_a_kill
from tests.support.runs import assert_same_run, largest_difference
from tests.support.tiny import sentence, write_rows

NAMES = ["ant", "bee", "cat", "dog"]
STOCK = transformers.AutoModelForSequenceClassification
LEARNING = {"optimizer": "adamw", "learning_rate": 0.01, "max_steps": 12}
LEARNING |= {"global_batch_size": 40, "micro_batch_tokens": 1024}


def make_rows(count, seed=0, names=NAMES):
    """Each label has a word that gives it away. Some rows have no label."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        own = [n for n in range(len(names)) if generator.random() < 0.6 / (n + 1)]
        words = [f"w{n}" for n in own] * 3 + [sentence(generator, generator.choice([1, 2, 9]))]
        rows.append({"text": " ".join(words), "labels": [names[n] for n in own]})
    return rows


@pytest.fixture
def options(train, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", make_rows(80))
    return {"train_data": data, "threshold_fraction": 0.3, "max_steps": 4}


@pytest.fixture
def fit(train, options):
    return lambda **changes: train("classification", **options | changes)


def thresholds(folder):
    return json.loads((folder / "isotrain.json").read_text())["details"]["thresholds"]


def stock_inputs(folder, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [[row[name] for row in rows] for name in ("text", "text_pair") if name in rows[0]]
    return tokenizer(*texts, padding=True, return_tensors="pt")


def multi_hot(rows, names=NAMES):
    return torch.tensor([[float(name in row["labels"]) for name in names] for row in rows])


def assert_stock_agrees(folder, model, limits, rows):
    """isotrain's predictions and metrics for `folder` are those of `model` and scikit-learn."""
    names = list(model.config.id2label.values())
    with torch.no_grad():
        output = model(**stock_inputs(folder, rows), labels=multi_hot(rows, names))
    scores = output.logits.sigmoid()
    found = scores > torch.tensor([limits[name] for name in names])
    assert 0 < found.sum() < found.numel()
    for answer, row, applies in zip(isotrain.predict(folder, rows), scores, found, strict=True):
        order = [n for n in row.argsort(descending=True).tolist() if applies[n]]
        assert answer["prediction"] == [names[n] for n in order]
        assert answer["scores"] == pytest.approx(row[order].tolist(), abs=1e-5)
    expected = {
        f"{mean}_f1": f1_score(multi_hot(rows, names), found, average=mean, zero_division=math.nan)
        for mean in ("micro", "macro")
    }
    expected |= {"rows": len(rows), "loss": float(output.loss)}
    assert isotrain.evaluate(folder, rows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.full)])
def test_weights_equal_a_plain_loop_on_the_stock_loss(fit, workers):
    rows = make_rows(23)
    whole = {"train_data": rows, "threshold_fraction": 0, "global_batch_size": len(rows)}
    start = fit(**whole, learning_rate=0, max_steps=1)
    run = fit(**whole, learning_rate=0.5, lr_scheduler="constant", max_steps=5, workers=workers)

    model, losses = STOCK.from_pretrained(start.model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(5):
        loss = model(**stock_inputs(start.model, rows), labels=multi_hot(rows)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert run.column("loss") == pytest.approx(losses, abs=1e-5)
    assert largest_difference(run.weights, model.state_dict()) < 1e-5
    assert largest_difference(run.weights, start.weights) > 1e-2

    shares = (multi_hot(rows).sum(0) + 0.5) / (len(rows) + 1)
    assert start.weights["classifier.bias"].sigmoid() == pytest.approx(shares, abs=1e-6)
    assert "details" not in json.loads((run.model / "isotrain.json").read_text())


@pytest.mark.slow
def test_one_model_and_one_set_of_thresholds_through_a_kill(train, options, tmp_path, monkeypatch):
    recipe = train.options("classification", dropout=0.1, **options, eval_fraction=0.2)
    del recipe["output_dir"]
    alone, broken = assert_one_model_through_a_kill(recipe, tmp_path, monkeypatch)
    assert thresholds(broken.model) == thresholds(alone.model)
    assert len(set(thresholds(alone.model).values())) > 1
    assert broken.column("eval_macro_f1") == alone.column("eval_macro_f1")


@pytest.mark.parametrize(
    "strategy",
    ["fsdp", *(pytest.param(f"zero{stage}", marks=pytest.mark.full) for stage in (1, 2, 3))],
)
def test_every_strategy_gives_the_same_model_and_thresholds(fit, strategy):
    alone, shared = fit(dropout=0.1), fit(dropout=0.1, workers=2, strategy=strategy)
    assert_same_run(shared, alone)
    assert thresholds(shared.model) == thresholds(alone.model)


@pytest.mark.full
def test_an_exact_run_has_the_same_bytes_on_two_workers(fit):
    alone, shared = (fit(dropout=0.1, exact=True, workers=workers) for workers in (1, 2))
    assert shared.model_bytes == alone.model_bytes
    assert thresholds(shared.model) == thresholds(alone.model)


@pytest.mark.parametrize(
    ("family", "pairs"), [("bert", True), pytest.param("llama", False, marks=pytest.mark.full)]
)
def test_the_stock_class_gives_the_same_predictions_and_scores(fit, tiny, family, pairs):
    pair = {"text_pair": "w7 w8"} if pairs else {}
    rows, unseen = ([row | pair for row in make_rows(60, seed)] for seed in (0, 1))
    run = fit(**LEARNING, model=tiny.model(family), train_data=rows, eval_data=unseen)
    assert_stock_agrees(run.model, STOCK.from_pretrained(run.model), thresholds(run.model), unseen)
    assert run.column("eval_macro_f1")[-1] == isotrain.evaluate(run, unseen)["macro_f1"]


def test_a_model_from_elsewhere_is_scored_at_one_half(tiny, tmp_path, capsys):
    torch.manual_seed(0)
    names, folder = ["dog", "ant", "cat", "bee"], tmp_path / "theirs"
    shutil.copytree(tiny.model("bert"), folder)
    settings = {"id2label": dict(enumerate(names)), "problem_type": "multi_label_classification"}
    model = STOCK.from_pretrained(folder, **settings)
    model.save_pretrained(folder)
    rows = make_rows(30)
    assert_stock_agrees(folder, model, dict.fromkeys(names, 0.5), rows)

    expected = isotrain.evaluate(folder, rows)
    ids = [row | {"labels": [names.index(name) for name in row["labels"]]} for row in rows]
    hot = [row | {"labels": multi_hot([row], names)[0].tolist()} for row in rows]
    assert isotrain.evaluate(folder, ids) == isotrain.evaluate(folder, hot) == expected
    with pytest.raises(isotrain.InputError, match="each of 3 labels, and the model has 4"):
        isotrain.evaluate(folder, [row | {"labels": row["labels"][:3]} for row in hot])
    with pytest.raises(isotrain.InputError, match="30 rows skipped for having no label"):
        isotrain.evaluate(folder, [row | {"labels": ""} for row in rows])
    some = [{"text": "w1 w2", "labels": {"ant": 1, "bee": 0}}]
    isotrain.evaluate(folder, some)
    assert "a 0 or a 1 for only some labels" in capsys.readouterr().err
    with pytest.raises(isotrain.InputError, match="'eel' is not among the model's"):
        isotrain.evaluate(folder, [{"text": "w1", "labels": ["ant", "eel"]}])


def test_thresholds_and_weights_ignore_the_evaluation_data(fit):
    unseen = make_rows(20, seed=1)
    opposite = [row | {"labels": sorted({*NAMES} - {*row["labels"]})} for row in unseen]
    plain, *others = (fit(eval_data=data) for data in (None, unseen, opposite))
    assert others[0].column("eval_micro_f1") != others[1].column("eval_micro_f1")
    for other in others:
        assert thresholds(other.model) == thresholds(plain.model)
        assert other.model_bytes == plain.model_bytes


def test_each_step_is_exported_with_its_own_thresholds(fit, tmp_path):
    # The loss on wrong labels rises as the model learns, so the best step is an early one.
    wrong = [row | {"labels": sorted({*NAMES} - {*row["labels"]})} for row in make_rows(20, 1)]
    recipe = LEARNING | {"lr_scheduler": "constant", "save_steps": 3, "keep_checkpoints": 9}
    run = fit(**recipe, eval_data=wrong, eval_steps=3, best_metric="loss")
    best = run.record["exported_step"]
    assert best < 12
    assert thresholds(run.model) == thresholds(fit(**recipe | {"max_steps": best}).model)

    isotrain.export(run.checkpoint(12), tmp_path / "last")
    assert thresholds(tmp_path / "last") == thresholds(fit(**recipe).model)
    assert thresholds(tmp_path / "last") != thresholds(run.model)
    assert isotrain.evaluate(run.checkpoint(12), wrong) == isotrain.evaluate(
        tmp_path / "last", wrong
    )


def test_a_lora_adapter_carries_the_thresholds(fit, tiny, tmp_path):
    run, rows = fit(**LEARNING, lora_rank=2), make_rows(30, seed=1)
    adapter, limits = run.folder / "adapter", thresholds(run.model)
    assert_stock_agrees(run.model, STOCK.from_pretrained(run.model), limits, rows)
    config = transformers.AutoConfig.from_pretrained(run.model)
    base = STOCK.from_pretrained(tiny.model("bert"), config=config)
    assert_stock_agrees(adapter, peft.PeftModel.from_pretrained(base, adapter), limits, rows)
    isotrain.export(run, tmp_path / "only", adapter_only=True)
    assert thresholds(tmp_path / "only") == limits


def test_a_trained_head_keeps_the_rows_of_its_labels_but_not_its_thresholds(fit, capsys):
    first = fit()
    rows = make_rows(40, names=["dog", "bee", "auk"])
    second = fit(model=first.model, train_data=rows, learning_rate=0, threshold_fraction=0)
    assert "keeps its weights for 2 labels. Added: 'auk'." in capsys.readouterr().err
    for name in ("classifier.weight", "classifier.bias"):
        assert torch.equal(second.weights[name][[1, 2]], first.weights[name][[1, 3]])
    assert "details" not in json.loads((second.model / "isotrain.json").read_text())


def test_a_run_on_0_1_columns_is_evaluated_on_any_form(fit):
    lists = make_rows(40)
    flags = [{"text": r["text"]} | {name: name in r["labels"] for name in NAMES} for r in lists]
    run = fit(train_data=flags)
    assert run.model_bytes == fit(train_data=lists).model_bytes
    assert isotrain.evaluate(run, flags) == isotrain.evaluate(run, lists)
    with pytest.raises(isotrain.InputError, match="has no column 'dog'"):
        isotrain.evaluate(run, flags, ignore_columns="dog")


def test_numbers_come_back_as_numbers(fit):
    run = fit(train_data=make_rows(40, names=[10, 2, 7]), **LEARNING)
    found = {x for row in isotrain.predict(run, make_rows(20)) for x in row["prediction"]}
    assert found
    assert found <= {10, 2, 7}


@pytest.mark.parametrize("gap", [2.0, 0.3])
def test_thresholds_separate_what_can_be_separated(gap):
    truth = torch.arange(200)[:, None] % torch.tensor([2, 5]) == 0
    logits = torch.tensor([2.0, -4.0]) + gap * truth
    limits = torch.tensor(choose_thresholds(logits, truth))
    assert torch.equal(logits.sigmoid() > limits, truth)


def test_a_rare_label_leans_on_the_common_ones():
    truth = torch.zeros(200, 3, dtype=torch.bool)
    truth[:50, 0] = truth[0, 1] = True
    logits = torch.where(truth, 0.0, -4.0)
    logits[0, 1] = -4.5  # Catching this one row would mean predicting the label for every row.
    common, rare, absent = choose_thresholds(logits, truth)
    assert torch.tensor(-4.0).sigmoid() < min(common, rare, absent)
    assert max(common, rare, absent) < 0.5
    assert choose_thresholds(logits, truth & False) == [0.5] * 3


def test_a_flat_curve_gives_the_threshold_nearest_to_one_half():
    truth = torch.arange(100)[:, None] % 2 == 0
    assert choose_thresholds(torch.where(truth, 8.0, -8.0), truth) == [0.5]
    (uninformed,) = choose_thresholds(torch.zeros(100, 1), truth)
    assert 0.4 < uninformed < 0.5


def test_word_tags_that_dont_line_up_are_not_taken_for_sets(tiny):
    rows = [{"text": f"w1 w{n} w3.", "labels": ["B-x", "O", "O", "O"]} for n in range(9)]
    with pytest.raises(isotrain.InputError):
        isotrain.dry_run(model=tiny.model("bert"), train_data=rows)
