"""What docs/serving.md shows gives isotrain's predictions."""

import pytest
import transformers

import isotrain
from tests.support.pages import blocks
from tests.support.photographs import write_classes, write_model
from tests.support.tiny import make_rows


def texts_for(task):
    return [row["text"] for row in make_rows(task, 12, seed=4)]


@pytest.mark.slow
def test_the_pipeline_and_onnx_runtime_answer_as_predict_does(train, tmp_path, monkeypatch):
    run = train("classification", output_dir=tmp_path / "run", epochs=2, max_length=12)
    monkeypatch.chdir(tmp_path)
    texts, printed = texts_for("classification"), []
    assert max(len(text.split()) for text in texts) > 12
    names = {"print": printed.append, "more_texts": texts}
    for block in blocks("docs/serving.md", "python"):
        exec(block.replace("texts = [", "texts = more_texts + ["), names)

    rows = isotrain.predict(run, names["texts"])
    assert len(rows) == len(texts) + 2
    from_pipeline, from_onnx = printed
    for answers in ([(each["label"], each["score"]) for each in from_pipeline], from_onnx):
        labels, scores = zip(*answers, strict=True)
        assert list(labels) == [row["prediction"] for row in rows]
        assert list(scores) == pytest.approx([row["score"] for row in rows], abs=1e-5)


def test_a_pipeline_fills_a_mask_as_predict_does(train):
    run, text = train("masked-lm", max_steps=2), "w1 w7 [MASK] w3"
    best = transformers.pipeline("fill-mask", str(run.model))(text)[0]
    row = isotrain.predict(run, text=text)
    assert row["prediction"] == text.replace("[MASK]", best["token_str"])
    assert row["scores"] == pytest.approx([best["score"]], abs=1e-5)


def test_a_pipeline_scores_each_of_several_labels_as_predict_does(train):
    rows = [
        {"text": text, "labels": ["a", "b", "c"][number % 3 :]}
        for number, text in enumerate(texts_for("classification"))
    ]
    run = train("classification", train_data=rows, task="multi-label", epochs=4)
    (answers,) = transformers.pipeline("text-classification", str(run.model), top_k=None)(["w0 w5"])
    chosen = [answer for answer in answers if answer["score"] > 0.5]
    row = isotrain.predict(run, text="w0 w5")
    assert row["prediction"] == [answer["label"] for answer in chosen] != []
    assert row["scores"] == pytest.approx([answer["score"] for answer in chosen], abs=1e-5)


def test_a_pipeline_tags_a_word_of_several_tokens_as_predict_does(train):
    run, text = train("token-classification", epochs=2), "w1s w30 w22s w5"
    tagger = transformers.pipeline("token-classification", str(run.model), ignore_labels=[])
    groups = tagger(text, aggregation_strategy="first")
    expected = [group["entity_group"] for group in groups for _ in group["word"].split()]
    tags = isotrain.predict(run, text=text)["prediction"]
    assert [tag.rpartition("-")[2] for tag in tags] == expected


def test_a_pipeline_classifies_an_image_as_predict_does(tmp_path):
    write_classes(photographs := tmp_path / "photographs")
    write_model(tmp_path / "vit")
    options = {"model": tmp_path / "vit", "train_data": photographs, "max_steps": 2}
    model = isotrain.train(**options, output_dir=tmp_path / "run").model_dir
    path = str(min(photographs.glob("*/*")))
    best = transformers.pipeline("image-classification", model)(path)[0]
    (row,) = isotrain.predict(model, [{"image": path}])
    assert row["prediction"] == best["label"]
    assert row["score"] == pytest.approx(best["score"], abs=1e-5)
