import math

import numpy as np
import pytest
import torch
import transformers

import isotrain
from isotrain.workloads.text.tasks.base import TaskSettings
from isotrain.workloads.text.tasks.masked_lm import MaskedLanguageModel
from tests.support import families, plain_loops
from tests.support import tiny as tiny_models
from tests.support.promise import assert_matches_a_plain_loop
from tests.support.tiny import make_rows, word_tokenizer


def load(run):
    model = transformers.AutoModelForMaskedLM.from_pretrained(run.model)
    return model, transformers.AutoTokenizer.from_pretrained(run.model)


def test_the_shares_are_berts_and_special_tokens_are_spared():
    task = MaskedLanguageModel(
        TaskSettings(task="masked-lm", max_length=512), transformers.BertConfig(), word_tokenizer()
    )
    ids = np.array([2, *[7] * 200, 3])
    batch = task.collate([{"input_ids": ids, "seed": (0, 0, row)} for row in range(400)])
    shown = batch["input_ids"].flatten()[batch["supervised"]]
    assert len(shown) == 400 * 30
    assert set(batch["targets"].tolist()) == {7}
    assert (shown == 4).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == 7).float().mean() == pytest.approx(0.1, abs=0.015)
    assert (batch["input_ids"] != torch.from_numpy(ids)).sum() == (shown != 7).sum()


@pytest.mark.parametrize("family", ["distilbert", "roberta", "modernbert", "electra"])
def test_packed_and_plain_families_follow_a_plain_loop(train, tmp_path, capsys, family):
    families.build(family, "MaskedLM", pad_token_id=0, vocab_size=47).save_pretrained(
        tmp_path / "model"
    )
    tokenizer = word_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(tmp_path / "model")
    assert_matches_a_plain_loop(
        train.options("masked-lm", model=tmp_path / "model"),
        transformers.AutoModelForMaskedLM,
        lambda *given: plain_loops.masked_lm_loss(*given[:3], lambda row: (0, given[3], row)),
        steps=3,
    )
    assert "fast path is off" not in capsys.readouterr().err


def test_evaluation_hides_the_same_tokens_whatever_the_seed_and_step(train):
    rows = make_rows("masked-lm", 9, seed=1)
    run = train("masked-lm", eval_data=rows, learning_rate=0, epochs=2, seed=5)
    expected = plain_loops.masked_lm_loss(*load(run), rows, lambda row: (row,)).item()
    assert run.column("eval_loss") == pytest.approx([expected] * 2, abs=1e-5)
    assert isotrain.evaluate(run, rows)["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "targets"), [("bert", None), ("bert-mlm", "query,word_embeddings")]
)
def test_lora_that_unties_the_head_exports_all_of_it(train, tmp_path, family, targets):
    model, tokenizer = tiny_models.build(family, 0.0)
    if targets:
        torch.nn.init.normal_(model.cls.predictions.bias)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    rows, options = make_rows("masked-lm", 9, seed=1), {"lora_rank": 2, "lora_targets": targets}
    run = train("masked-lm", model=tmp_path / "model", eval_data=rows, max_steps=4, **options)
    expected = pytest.approx(run.column("eval_loss")[-1], abs=1e-5)
    assert plain_loops.masked_lm_loss(*load(run), rows, lambda row: (row,)).item() == expected
    adapter = isotrain.export(run, tmp_path / "adapter", adapter_only=True)
    assert isotrain.evaluate(adapter, rows)["loss"] == expected


def test_a_long_document_is_split_and_loses_nothing(train):
    said = isotrain.dry_run(
        **train.options("masked-lm", train_data=["w1 " * 25, " "], max_length=12)
    )
    assert "3 examples with 31 tokens" in said
    assert "1 row skipped for having no text" in said


def test_the_export_fills_masks_as_isotrain_does_and_then_classifies(train, capsys):
    run = train("masked-lm", max_steps=3)
    texts = ["w1 [MASK] w2", "[MASK] w3 w4 w5 [MASK]", "W6"]
    model, tokenizer = load(run)
    for text, row in zip(texts, isotrain.predict(run, texts), strict=True):
        ids = torch.tensor(tokenizer(text).input_ids)
        scores, tokens = model(ids[None]).logits[0, ids == 4].softmax(-1).max(-1)
        words = [word.removeprefix("##") for word in tokenizer.convert_ids_to_tokens(tokens)]
        assert row["prediction"] == text.replace("[MASK]", "{}").format(*words)
        assert row["scores"] == pytest.approx(scores.tolist(), abs=1e-5)
    assert "1 row with no [MASK] to fill in" in capsys.readouterr().err

    classifier = train("classification", model=run, learning_rate=0, max_steps=1)
    name = "bert.encoder.layer.0.output.dense.weight"
    assert torch.equal(classifier.weights[name], run.weights[name])
    assert classifier.record["recipe"]["task"] == "classification"
