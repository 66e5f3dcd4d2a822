"""--generate scores the texts that `predict` writes, and --top-k agrees with transformers."""

import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

import isotrain
from isotrain import InputError
from isotrain.data.readers.objects import ListTable
from isotrain.data.sources import open_table
from isotrain.workloads.text.chat.builtin import builtin_template
from isotrain.workloads.text.tasks.base import TaskSettings
from isotrain.workloads.text.tasks.dpo import PreferenceTuning
from isotrain.workloads.text.tasks.sft import SupervisedFineTuning
from tests.commands.evaluate.cases import assert_logged, errors_of, line_of, pairs, train_task
from tests.support.runs import Trainer, invoke
from tests.support.tiny import byte_tokenizer, make_rows, write_rows


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    return Trainer(tiny, tmp_path_factory.mktemp("tuned"))("sft", max_steps=2)


def rouge(answer, text):
    return RougeScorer(["rougeL"]).score(answer, text)["rougeL"].fmeasure


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 5, "seed": 4}])
def test_the_scores_are_rouge_scores_for_the_texts_of_predict(
    tuned, tmp_path, sampling, pooled_workers
):
    rows, options = make_rows("sft", 36, seed=2), {"max_new_tokens": 6} | sampling
    texts = [row["prediction"] for row in isotrain.predict(tuned, rows, **options)]
    for row, text in zip(rows[::3], texts[::3], strict=True):
        row["completion"] = text if "<" not in text and text.strip() else row["completion"]
    rows[1]["completion"] = ""
    metrics, errors = errors_of(tuned, tmp_path, rows, generate=True, workers=2, **options)
    scored = {
        n: (r["completion"], t)
        for n, (r, t) in enumerate(zip(rows, texts, strict=True), 1)
        if n != 2
    }
    wrong = {n: text for n, (answer, text) in scored.items() if answer.split() != text.split()}
    assert 0 < metrics["exact_match"] == pytest.approx(1 - len(wrong) / 35)
    assert metrics["rouge_l"] == pytest.approx(statistics.fmean(rouge(*p) for p in scored.values()))
    assert {line_of(error): error["prediction"] for error in errors} == wrong
    overlaps = [rouge(error["completion"], error["prediction"]) for error in errors]
    assert [error["rouge_l"] for error in errors] == pytest.approx(sorted(overlaps), abs=1e-6)


def test_a_chat_is_scored_on_its_last_answer(tuned, capsys):
    roles = ["user", "assistant", "user", "assistant"]
    turns = [{"role": role, "content": f"w{n}"} for n, role in enumerate(roles)]
    options = {"max_new_tokens": 3, "temperature": 1.0}
    turns[-1]["content"] = isotrain.predict(tuned, [{"messages": turns}], **options)[0][
        "prediction"
    ]
    rows = [{"messages": turns}, {"messages": turns[:3]}]
    assert isotrain.evaluate(tuned, rows, generate=True, **options)["exact_match"] == 1
    assert "1 row left out for not ending with an answer" in capsys.readouterr().err
    with pytest.raises(InputError, match="No row ends with an answer"):
        isotrain.evaluate(tuned, rows[1:], generate=True)
    with pytest.raises(InputError, match="is tokenised already"):
        isotrain.evaluate(tuned, [{"input_ids": [1, 9, 8]}], generate=True)


def calling(**arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


@pytest.mark.parametrize("kind", [SupervisedFineTuning, PreferenceTuning])
def test_a_tool_call_is_compared_as_the_model_is_taught_to_write_it(kind, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = builtin_template("chatml", tokenizer)
    settings = TaskSettings(task=kind.name, max_length=999)
    task = kind(settings, transformers.LlamaConfig(), tokenizer)
    role, other = ("chosen", {"rejected": "No"}) if kind.name == "dpo" else ("completion", {})
    given = [{"prompt": "Call", role: [call]} | other for call in (calling(a=1), calling(b=2))]
    pq.write_table(pa.Table.from_pylist(given), tmp_path / "calls.parquet")  # It pads with nulls.
    for table in (ListTable(given), open_table(tmp_path / "calls.parquet")):
        rows = next(table.batches(1))
        (example,) = task.encoder(table, training=True, decimal=None)(rows).examples
        taught = task.describe_example({name: np.array(ids) for name, ids in example.items()})
        (reference,) = task.references(table, rows)
        assert '{"a": 1}' in reference
        assert f"⟦{reference}<|im_end|>⟧" in taught


def test_a_whole_chat_is_scored_on_its_own_answer_and_not_on_the_column_beside_it(tuned):
    asked, options = [{"role": "user", "content": "w1"}], {"max_new_tokens": 3, "temperature": 1.0}
    first, *others = isotrain.predict(tuned, [{"messages": asked}] * 3, **options)
    rows = [{"messages": asked, "response": first["prediction"]}]
    for row, unused in zip(others, ["", "w2 w3 w4 w5 w6"], strict=True):
        answer = {"role": "assistant", "content": row["prediction"]}
        rows.append({"messages": [*asked, answer], "response": unused})
    metrics = isotrain.evaluate(tuned, rows, generate=True, **options)
    assert (metrics["rows"], metrics["exact_match"]) == (3, 1)


@pytest.mark.slow
def test_seq2seq_scores_as_in_training_and_takes_the_options(train, tiny):
    sources = {name: tiny.data("seq2seq", 5, seed) for seed, name in enumerate("ab", 1)}
    learning = {"optimizer": "adamw", "learning_rate": 0.01, "max_steps": 12}
    run = train("seq2seq", eval_data=sources, eval_steps=12, **learning)
    assert_logged(run, isotrain.evaluate(run, generate=True))
    options = {"max_new_tokens": 9, "temperature": 2.0}
    answers = isotrain.predict(run, sources["b"], **options)
    expected = statistics.fmean(rouge(row["target"], row["prediction"]) for row in answers)
    assert (
        0 < isotrain.evaluate(run, generate=True, **options)["b_rouge_l"] == pytest.approx(expected)
    )


@pytest.mark.slow
def test_dpo_is_scored_against_the_chosen_answer(train, tmp_path):
    run, rows = train_task(train, "dpo", tmp_path), pairs(4, seed=2)
    rows[0]["chosen"] = isotrain.predict(run, rows, max_new_tokens=3)[0]["prediction"]
    assert isotrain.evaluate(run, rows, generate=True, max_new_tokens=3)["exact_match"] == 0.25


def test_sampling_draws_from_the_tokens_that_stock_generate_keeps(tuned):
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned.model)
    chat = [{"role": "user", "content": "w1 w2"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    for limits in ({"top_k": 4}, {"top_k": 6, "top_p": 0.5}):
        options = {"max_new_tokens": 1, "temperature": 3.0} | limits
        stock = model.generate(
            **prompt, do_sample=True, output_scores=True, return_dict_in_generate=True, **options
        )
        kept = torch.isfinite(stock.scores[0][0]).nonzero()
        answers = isotrain.predict(tuned, [{"prompt": "w1 w2"}] * 64, **options)
        assert {row["prediction"] for row in answers} == {
            tokenizer.decode(token).replace("<end>", "") for token in kept
        }
    with pytest.raises(InputError, match="--top-k has no effect without sampling"):
        isotrain.predict(tuned, text="w1", top_k=2)


@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_the_top_classes_are_the_pipelines(train, task, tmp_path):
    run, texts = train_task(train, task, tmp_path), ["w0 w5", "w1", "w2 w2 w9"]
    stock = transformers.pipeline("text-classification", str(run.model), device="cpu")
    for most in (2, 50):
        answers = isotrain.predict(run, texts, top_k=most)
        for answer, top in zip(answers, stock(texts, top_k=most), strict=True):
            assert answer["top_labels"] == [each["label"] for each in top]
            assert answer["top_scores"] == pytest.approx([each["score"] for each in top], abs=1e-5)
    shown = invoke("predict", run.folder, "--text", texts[0], "--top-k", 2).stdout
    assert [line.split("\t")[1] for line in shown.splitlines()] == answers[0]["top_labels"][:2]


def test_other_tasks_refuse_the_options(train, tmp_path):
    run = train("regression", max_steps=1)
    data = write_rows(tmp_path / "rows.jsonl", make_rows("regression", 3))
    with pytest.raises(InputError, match=r"--top-k is for models that .* class.* regression"):
        isotrain.predict(run, data, top_k=2)
    with pytest.raises(InputError, match="It is for sft, dpo and seq2seq"):
        isotrain.evaluate(run, data, generate=True)
    with pytest.raises(InputError, match="--unseen-labels is for classification"):
        isotrain.evaluate(run, data, unseen_labels="wrong")
