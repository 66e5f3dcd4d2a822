import random

import numpy as np
import pytest
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

import isotrain
from isotrain import InputError
from isotrain.workloads.text.tasks.overlap import rouge_l
from tests.support import families, plain_loops
from tests.support.promise import assert_matches_a_plain_loop
from tests.support.tiny import WORDS, make_rows, word_tokenizer

SCORER = RougeScorer(["rougeL"])


def test_rouge_l_is_the_reference_packages():
    generator = random.Random(0)
    for _ in range(300):
        text, target = (
            " ".join(
                generator.choices(["A", "a,", "b", "c?", "it's", "7"], k=generator.randint(1, 90))
            )
            for _ in range(2)
        )
        assert rouge_l(text, target) == pytest.approx(SCORER.score(target, text)["rougeL"].fmeasure)


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        ("猫が好き", "犬が好き", 0.75),
        ("привет мир", "Привет", 2 / 3),
        ("हिन्दी भाषा", "हिन्दी", 2 / 3),
        ("", "a", 0),
    ],
)
def test_rouge_l_reads_other_scripts(text, target, expected):
    assert rouge_l(text, target) == pytest.approx(expected)


def test_the_export_writes_what_isotrain_predicts_and_scores(train):
    rows = [
        {"source": f"{a} {b}" + " ." * (n % 4), "target": f"{b} {a}"}
        for n, (a, b) in enumerate(zip(WORDS[:12], WORDS[12:], strict=False))
    ]
    options = {"optimizer": "adamw", "learning_rate": 0.02, "max_steps": 40, "eval_steps": 40}
    run = train("seq2seq", train_data=rows[:8], eval_data=rows, global_batch_size=8, **options)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    outputs = (model.generate(torch.tensor([tokenizer(row["source"]).input_ids])) for row in rows)
    written = [tokenizer.decode(ids[0], skip_special_tokens=True) for ids in outputs]
    assert [row["prediction"] for row in isotrain.predict(run, rows)] == written

    pairs = [(row["target"], text) for row, text in zip(rows, written, strict=True)]
    expected = {
        "loss": plain_loops.seq2seq_loss(model, tokenizer, rows).item(),
        "exact_match": np.mean([target == text for target, text in pairs]),
        "rouge_l": np.mean([SCORER.score(*pair)["rougeL"].fmeasure for pair in pairs]),
    }
    assert 0 < expected["exact_match"] < 1
    assert isotrain.evaluate(run, rows) == pytest.approx(expected | {"rows": 12}, abs=1e-4)
    assert {name: run.column(f"eval_{name}")[-1] for name in expected} == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("family", ["bart", "mbart", "m2m_100"])
def test_each_family_gets_its_own_decoder_input(train, tmp_path, family):
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
    settings = (
        families.SETTINGS["bart"] | tokens | {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
    )
    families.build(family, "Seq2SeqLM", **settings).save_pretrained(tmp_path / "model")
    word_tokenizer().save_pretrained(tmp_path / "model")
    options = train.options("seq2seq", model=tmp_path / "model")
    assert_matches_a_plain_loop(
        options,
        transformers.AutoModelForSeq2SeqLM,
        lambda *given: plain_loops.seq2seq_loss(*given[:3]),
        steps=3,
    )


def test_long_blank_and_unwritable_targets_are_counted(train):
    rows = make_rows("seq2seq", 4)[:1] + [
        {"source": "w1 w2", "target": t} for t in ("w3 " * 40, "", "w1 é")
    ]
    options = train.options("seq2seq", train_data=rows)
    said = isotrain.dry_run(**options)
    for phrase in (
        "cut to 30 tokens",
        "skipped for having no target",
        "with a character in the target",
    ):
        assert f"1 row {phrase}" in said
    with pytest.raises(InputError, match="42 tokens and --max-length is 30"):
        isotrain.dry_run(**options, overlong="error")


def test_a_source_that_training_has_is_a_copy_whatever_its_target(train):
    rows = make_rows("seq2seq", 6)
    options = train.options("seq2seq", train_data=rows, eval_data=[rows[0] | {"target": "w9 w8"}])
    assert "Overlap: 1 evaluation rows" in isotrain.dry_run(**options)


def test_a_target_of_classes_is_still_a_classifiers(tiny):
    rows = [
        {"text": row["text"], "target": row["label"] + " w1 w2 w3 w4 w5"}
        for row in make_rows("classification", 9)
    ]
    assert "Task: classification" in isotrain.dry_run(model=tiny.model("t5"), train_data=rows)
    with pytest.raises(InputError, match="bert model, which can't do seq2seq"):
        isotrain.dry_run(model=tiny.model("bert"), train_data=rows, task="seq2seq")
