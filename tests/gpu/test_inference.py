"""Evaluation, prediction and export on the device, against unmodified models on the CPU."""

import pytest
import transformers

import isotrain
from tests.gpu.devices import AMPERE, DEVICE
from tests.support import reference
from tests.support.tiny import make_rows

pytestmark = pytest.mark.slow

PROMPTS = ["w1", "w1 w2 w3 w4 w5", " ".join(["w7 w9"] * 10), "w3 w1", "w20 w21 w22"]


def predictions(*arguments, **options):
    rows = isotrain.predict(*arguments, **{"device": DEVICE, "precision": "fp32"} | options)
    return [row["prediction"] for row in rows]


def pipeline(name, model, **options):
    return transformers.pipeline(name, str(model), device="cpu", **options)


@pytest.mark.parametrize("task", reference.AUTO_CLASSES)
def test_evaluation_gives_the_stock_models_loss(train, tiny, tmp_path, task):
    data = tiny.data(task, 7, seed=1)
    options = train.options(task, 0.3, max_steps=2, eval_data=data)
    run = train(task, **options)
    exported = isotrain.export(run.checkpoint(2), tmp_path / "exported")
    model, tokenizer = reference.load(task, exported)
    rows, block = reference.read_rows(data), options.get("max_length")
    batch = reference.collate(reference.examples(task, rows, tokenizer, model.config, block))
    expected = model(**batch).loss.item()

    assert run.column("eval_loss") == [pytest.approx(expected, abs=1e-5)]
    on_cpu = isotrain.evaluate(run, data, device="cpu")
    in_fp32 = isotrain.evaluate(run, data, device=DEVICE, precision="fp32")
    assert in_fp32 == pytest.approx(on_cpu, abs=1e-4)
    assert on_cpu["loss"] == pytest.approx(expected, abs=1e-5)
    in_bf16 = isotrain.evaluate(run, data, device=DEVICE, precision="bf16")
    assert in_bf16["loss"] == pytest.approx(expected, rel=3e-2)


def test_classes_and_scores_are_a_pipelines(train):
    run = train("classification", max_steps=3)
    texts = [row["text"] for row in make_rows("classification", 12, seed=4)]
    expected = pipeline("text-classification", run.model)(texts)
    scores = [answer["score"] for answer in expected]
    rows = in_fp32 = isotrain.predict(run, texts, device=DEVICE, precision="fp32")
    assert [row["prediction"] for row in rows] == [answer["label"] for answer in expected]
    assert [row["score"] for row in rows] == pytest.approx(scores, abs=1e-5)
    rows = isotrain.predict(run, texts, device=DEVICE, precision="bf16")
    assert [row["score"] for row in rows] == pytest.approx(scores, abs=3e-2)
    assert rows != in_fp32
    assert isotrain.predict(run, texts, device=DEVICE) == (rows if AMPERE else in_fp32)


def test_numbers_and_tags_are_a_pipelines(train):
    run, pair = train("regression", max_steps=3), {"text": "w1 w2", "text_pair": "w3"}
    expected = pipeline("text-classification", run.model)(pair)["score"]
    assert predictions(run, [pair]) == [pytest.approx(expected, abs=1e-5)]

    run, words = train("token-classification", max_steps=3), ["w1", "w30", "w22", "w5"]
    tagged = pipeline("token-classification", run.model, ignore_labels=[])(" ".join(words))
    assert predictions(run, [{"tokens": words}]) == [[token["entity"] for token in tagged]]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generation_is_a_pipelines_and_sampling_is_the_cpus(tiny, family):
    model, length = tiny.model(family), {"max_new_tokens": 8}
    generator = pipeline("text-generation", model, do_sample=False, return_full_text=False)
    settings = length | {"skip_special_tokens": False}
    expected = [generator(prompt, **settings)[0]["generated_text"] for prompt in PROMPTS]
    assert len(set(expected)) > 2
    assert predictions(model, PROMPTS, **length) == expected

    sampling = length | {"temperature": 1.0, "top_p": 0.9, "seed": 3}
    sampled = predictions(model, PROMPTS, **sampling)
    assert sampled == predictions(model, PROMPTS, **sampling, device="cpu") != expected

    # Rounding may turn a near tie, after which the rest of that text differs too.
    in_bf16 = predictions(model, PROMPTS, **length, precision="bf16")
    assert sum(ours == theirs for ours, theirs in zip(in_bf16, expected, strict=True)) >= 3
