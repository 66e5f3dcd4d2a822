import csv
import json

import datasets
import pandas
import pyarrow.parquet
import pytest
import transformers

import isotrain
from isotrain import InputError, RunError
from isotrain.commands.batch_sizes import CHUNK_ROWS
from isotrain.data.sources import open_table
from isotrain.workloads.text.tasks.predicting import Predictor
from tests.support.runs import Run
from tests.support.tables import rows_of
from tests.support.tiny import make_rows, sentence, write_rows

PROMPTS = ["w1", "w1 w2 w3 w4 w5", " ".join(["w7 w9"] * 10), "w3 w1", "w3 w1", "w20 w21 w22"]


@pytest.fixture(scope="module")
def classifier(tiny, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("classifier"))
    recipe = tiny.recipe("classification") | {"optimizer": "adamw", "learning_rate": 0.01}
    isotrain.train(**recipe, epochs=3, output_dir=run)
    return run


@pytest.fixture
def small_chunks(monkeypatch, pooled_workers):
    monkeypatch.setitem(CHUNK_ROWS, "cpu", {False: 4, True: 4})


def texts_of(rows):
    return [row["prediction"] for row in rows]


def test_classes_and_scores_are_those_of_a_plain_pipeline(classifier):
    texts = [row["text"] for row in make_rows("classification", 12, seed=4)]
    expected = transformers.pipeline("text-classification", str(classifier.model))(texts)
    rows = isotrain.predict(classifier, texts)
    assert texts_of(rows) == [answer["label"] for answer in expected]
    assert [r["score"] for r in rows] == pytest.approx([a["score"] for a in expected], abs=1e-5)
    assert isotrain.predict(classifier, text=texts[0])["prediction"] == expected[0]["label"]


def test_pair_scores_are_those_of_a_plain_pipeline(train):
    run, pair = train("regression", max_steps=3), {"text": "w1 w2", "text_pair": "w3"}
    expected = transformers.pipeline("text-classification", str(run.model))(pair)["score"]
    assert isotrain.predict(run, **pair)["prediction"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="--text-pair"):
        isotrain.predict(run, text="w1 w2")


def test_tags_are_those_of_a_plain_pipeline_and_cover_overlong_sentences(train):
    run = train("token-classification", epochs=2)
    tagger = transformers.pipeline("token-classification", str(run.model), ignore_labels=[])
    expected = [token["entity"] for token in tagger("w1 w30 w22 w5.")]
    assert isotrain.predict(run, text="w1 w30 w22 w5.")["prediction"] == expected
    sentences = [["w1", "w2s", "\u200b"] * 50, []]
    rows = isotrain.predict(run, [{"tokens": words} for words in sentences])
    assert [len(tags) for tags in texts_of(rows)] == [150, 0]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_continuation_is_a_pipelines_whatever_its_neighbours(tiny, small_chunks, family):
    model = tiny.model(family)
    generator = transformers.pipeline("text-generation", str(model))
    settings = {"max_new_tokens": 8, "do_sample": False, "return_full_text": False}
    settings["skip_special_tokens"] = False
    expected = [generator(prompt, **settings)[0]["generated_text"] for prompt in PROMPTS]
    assert len(set(expected)) > 2
    for workers, tokens in [(1, 1), (1, 1000), (2, 1000)]:
        layout = {"workers": workers, "micro_batch_tokens": tokens}
        assert texts_of(isotrain.predict(model, PROMPTS, max_new_tokens=8, **layout)) == expected


def test_seeded_sampling_depends_only_on_the_seed_and_the_row(tiny, small_chunks):
    def sample(**changes):
        options = {"max_new_tokens": 8, "temperature": 1.0, "top_p": 0.9, "seed": 3} | changes
        return texts_of(isotrain.predict(tiny.model("llama"), PROMPTS, **options))

    first = sample()
    assert sample(micro_batch_tokens=1) == sample(workers=2) == first
    assert first[3] != first[4]
    assert sample(seed=4) != first
    assert sample(top_p=1e-9) == sample(temperature=0, top_p=1)


def test_sampling_follows_the_models_probabilities(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model("gpt2"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model("gpt2"))
    logits = model(**tokenizer("w1", return_tensors="pt")).logits[0, -1].detach()
    chance, token = (logits / 0.5).softmax(-1)[4:].max(0)
    rows = isotrain.predict(tiny.model("gpt2"), ["w1"] * 1500, max_new_tokens=1, temperature=0.5)
    share = texts_of(rows).count(tokenizer.decode(token + 4)) / len(rows)
    assert share == pytest.approx(float(chance), abs=4 * float(chance / 1500) ** 0.5)


@pytest.mark.parametrize("kind", ["gpt2", "classifier"])
def test_empty_and_overlong_texts_each_get_an_answer(tiny, classifier, capsys, kind):
    import random

    texts = ["", "   ", sentence(random.Random(0), 55), sentence(random.Random(0), 500)]
    model, options = (classifier, {}) if kind == "classifier" else (tiny.model(kind), {})
    options |= {"max_new_tokens": 8} if kind == "gpt2" else {}
    assert [row["text"] for row in isotrain.predict(model, texts, **options)] == texts
    assert "1 row cut to" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"row 4: the \w+ has 50\d tokens"):
        isotrain.predict(model, texts, overlong="error", **options)


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet"])
def test_rows_of_several_files_come_out_in_order_and_whole(
    classifier, small_chunks, tmp_path, extension
):
    rows = [r | {"id": f"{n:03}"} for n, r in enumerate(make_rows("classification", 20))]
    rows += rows[:3]
    (tmp_path / "in").mkdir()
    for number, part in enumerate([rows[:12], rows[12:13], rows[13:]]):
        write_rows(tmp_path / "in" / f"{number}.jsonl", part)
    output = tmp_path / f"out.{extension}"
    isotrain.predict(classifier, tmp_path / "in", output=output, workers=2)
    written = {
        "csv": lambda: list(csv.DictReader(output.read_text("utf-8-sig").splitlines())),
        "jsonl": lambda: [json.loads(line) for line in output.read_text().splitlines()],
        "parquet": lambda: pyarrow.parquet.read_table(output).to_pylist(),
    }[extension]()
    assert [{name: row[name] for name in rows[0]} for row in written] == rows
    assert texts_of(written) == texts_of(isotrain.predict(classifier, rows))


def test_a_failed_prediction_leaves_no_file_and_goes_on_where_it_was(
    tiny, small_chunks, tmp_path, monkeypatch
):
    options = {"model": tiny.model("gpt2"), "data": PROMPTS * 3, "temperature": 1.0}
    options |= {"max_new_tokens": 4, "output": tmp_path / "out" / "answers.jsonl"}
    options["output"].parent.mkdir()
    expected = isotrain.predict(**options | {"output": None})
    answered, real = [], Predictor.__call__

    def failing_once(self, chunk):
        answered.append(chunk.numbers[0])
        if answered == [0, 4, 8]:
            raise OSError("the power went")
        return real(self, chunk)

    monkeypatch.setattr(Predictor, "__call__", failing_once)
    with pytest.raises(RunError, match="the power went"):
        isotrain.predict(**options)
    assert not list(options["output"].parent.iterdir())
    isotrain.predict(**options, micro_batch_tokens=30)
    assert answered == [0, 4, 8, 8, 12, 16]
    assert [json.loads(line) for line in options["output"].read_text().splitlines()] == expected

    answered.clear()
    with pytest.raises(RunError):
        isotrain.predict(**options)
    isotrain.predict(**options, seed=1)
    assert answered == [0, 4, 8, 0, 4, 8, 12, 16]


def test_generated_text_cannot_become_a_formula(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "isotrain.workloads.text.tasks.causal_lm.CausalLanguageModel.decode", lambda *_: "=1+1"
    )
    isotrain.predict(tiny.model("gpt2"), ["=w1"], output=tmp_path / "out.csv", max_new_tokens=1)
    assert (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()[1] == "=w1,'=1+1"


def test_a_frame_or_a_dataset_comes_back_as_one(classifier):
    frame = pandas.DataFrame({"text": ["w0 w5", "w2 w5"], "score": [7, 8]}, index=["a", "b"])
    expected = texts_of(isotrain.predict(classifier, list(frame["text"])))
    answered = isotrain.predict(classifier, frame)
    pandas.testing.assert_frame_equal(answered[["text", "score"]], frame)
    assert list(answered.columns) == ["text", "score", "prediction", "score_2"]
    assert list(answered["prediction"]) == expected
    dataset = isotrain.predict(classifier, datasets.Dataset.from_pandas(frame).select([1, 0]))
    assert (list(dataset["score"]), list(dataset["prediction"])) == ([8, 7], expected[::-1])


def test_options_that_would_do_nothing_are_refused(classifier, tiny):
    with pytest.raises(InputError, match="--temperature is for models that generate"):
        isotrain.predict(classifier, ["w1"], temperature=1)
    with pytest.raises(InputError, match="no room for a prompt"):
        isotrain.predict(tiny.model("gpt2"), ["w1"], max_new_tokens=64)
    with pytest.raises(InputError, match="not trained on sentence pairs"):
        isotrain.predict(classifier, text="w1", text_pair="w2")


def test_a_label_like_a_formula_stays_text(train, tmp_path, capsys):
    rows = [{"text": f"w{n} w2", "label": ["=1+1", "@SUM(A1)"][n % 2]} for n in range(8)]
    run = train("classification", train_data=rows, max_steps=1)
    isotrain.predict(run.folder, rows, output=tmp_path / "out.csv")
    written = rows_of(open_table(tmp_path / "out.csv"))
    assert {row["prediction"] for row in written} <= {"'=1+1", "'@SUM(A1)"}
    assert [row["label"] for row in written] == [row["label"] for row in rows]
    assert "8 input cells that could run as a formula" in capsys.readouterr().err
