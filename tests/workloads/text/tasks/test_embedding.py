import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn import metrics

import isotrain
from isotrain import InputError
from isotrain.models.sentence_encoder import SentenceEncoder
from isotrain.workloads.text.tasks import retrieval
from tests.support import plain_loops
from tests.support.promise import assert_matches_a_plain_loop
from tests.support.runs import invoke, rewind
from tests.support.tiny import make_rows, write_rows

TEXTS = ["w1 w2 w3 w4 w5 w6", "w7", "w8 w9 w10"]


def vectors(model, rows=TEXTS, **options):
    return np.array([row["embedding"] for row in isotrain.predict(model, rows, **options)])


def with_negatives():
    """From none to two a row. One is a copy of its own row's positive."""
    rows, others = make_rows("embedding", 12), make_rows("masked-lm", 24, seed=3)
    for number, row in enumerate(rows):
        row["negative"] = [other["text"] for other in others[2 * number :][: number % 3]]
    rows[1]["negative"] = [rows[1]["positive"]]
    return rows


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_negatives_and_the_scale_follow_a_plain_loop(train, tiny, tmp_path, monkeypatch, family):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 100)
    model = shutil.copytree(tiny.model(family), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or "<end>"
    tokenizer.save_pretrained(model)
    data = write_rows(tmp_path / "rows.jsonl", with_negatives())
    options = train.options("embedding", model=model, train_data=data, similarity_scale=7)
    assert_matches_a_plain_loop(
        options, transformers.AutoModel, lambda *given: plain_loops.embedding_loss(*given[:3], 7)
    )


def test_lists_in_a_csv_cell_are_the_same_passages(train, tmp_path):
    rows = with_negatives()
    pd.DataFrame(rows).rename(columns={"query": "anchor"}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    expected = train("embedding", train_data=rows, max_steps=2)
    assert (
        train("embedding", train_data=tmp_path / "rows.csv", max_steps=2).model_bytes
        == expected.model_bytes
    )


def test_a_list_as_numpy_prints_it_is_not_joined_into_one_passage(train):
    rows = with_negatives()
    printed = [row | {"negative": str(np.array(row["negative"]))} for row in rows]
    one, other = (train("embedding", train_data=data, max_steps=2) for data in (rows, printed))
    assert one.model_bytes == other.model_bytes


def test_numbered_columns_are_the_same_negatives(train):
    rows = with_negatives()
    wide = [
        {"query": row["query"], "positive": row["positive"]}
        | dict(zip(["negative_1", "negative_2"], [*row["negative"], None, None], strict=False))
        for row in rows
    ]
    one, other = (train("embedding", train_data=data, max_steps=2) for data in (rows, wide))
    assert one.model_bytes == other.model_bytes


def test_the_scores_are_scikit_learns_over_the_distinct_passages(train, tiny, monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 100)
    rows = make_rows("embedding", 30, seed=1)
    rows[3]["query"] = rows[4]["query"]
    rows[0]["negative"] = "w30 w31"
    rows = [{"negative": None} | row for row in rows]
    run = train("embedding", eval_data=rows, max_steps=2, workers=2)
    queries = sorted({row["query"] for row in rows})
    passages = sorted({row["positive"] for row in rows} | {"w30 w31"})
    pairs = {(row["query"], row["positive"]) for row in rows}
    truth = np.array([[(query, passage) in pairs for passage in passages] for query in queries])
    scores = vectors(run, queries) @ vectors(run, passages).T
    ranks = np.take_along_axis(truth, np.argsort(-scores), 1).argmax(1) + 1
    logs = torch.tensor(20 * scores).log_softmax(1)
    own = [logs[queries.index(row["query"]), passages.index(row["positive"])] for row in rows]
    expected = {"rows": 30, "loss": -np.mean(own), "passages": len(passages)}
    expected |= {"recall_at_1": np.mean(ranks == 1), "mrr": np.mean(1 / ranks)}
    expected |= {"ndcg_at_10": metrics.ndcg_score(truth, scores, k=10)}
    assert isotrain.evaluate(run, rows) == pytest.approx(expected, abs=1e-4)
    assert run.column("eval_mrr") == [pytest.approx(expected["mrr"])]


def test_one_vector_for_every_text_scores_worst():
    same, keys = torch.ones(20, 1), torch.arange(1, 21)
    outputs = dict.fromkeys(["passage_keys", "query_keys", "positives"], keys)
    scores = retrieval.retrieve(outputs | {"passages": same, "queries": same}, 20).scores()
    assert (scores["recall_at_1"], scores["ndcg_at_10"], scores["mrr"]) == (
        0,
        0,
        pytest.approx(1 / 20),
    )


def test_the_export_gives_the_same_vectors_with_the_stock_class(train, tmp_path):
    run = train("embedding", max_steps=2)
    model, tokenizer = (
        kind.from_pretrained(run.model)
        for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    expected = plain_loops.embed(model, tokenizer, TEXTS).detach().numpy()
    np.testing.assert_allclose(vectors(run), expected, atol=1e-6)
    printed = json.loads(invoke("predict", run.folder, "--text", TEXTS[0]).stdout)
    np.testing.assert_allclose(printed, expected[0], atol=1e-6)
    for name, read in {"parquet": pd.read_parquet, "csv": pd.read_csv}.items():
        cells = read(isotrain.predict(run, TEXTS, output=tmp_path / f"out.{name}"))["embedding"]
        found = [json.loads(cell) if name == "csv" else cell for cell in cells]
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["mean", "cls", "lasttoken", "max", "weightedmean"])
def test_sentence_transformers_settings_are_read_and_written(train, tiny, tmp_path, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    modules = [Transformer(str(tiny.model("bert")), max_seq_length=7), Pooling(16, pooling)]
    prompts = {"query": "w20 ", "document": "" if pooling == "cls" else "w21 w22 "}
    SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="query").save(
        str(tmp_path / "start"), create_model_card=False
    )
    run = train("embedding", model=tmp_path / "start", max_steps=2, lora_rank=2)
    assert run.record["recipe"]["max_length"] == 7
    copies = [
        isotrain.export(source, tmp_path / source.name / "copy")
        for source in (run.checkpoint(2), run.model)
    ]
    for folder in (tmp_path / "start", run.model, *copies):
        stock = SentenceTransformer(str(folder), device="cpu")
        encoders = {
            "text": stock.encode,
            "query": stock.encode_query,
            "positive": stock.encode_document,
        }
        for column, encode in encoders.items():
            found = vectors(folder, [{column: text} for text in TEXTS])
            np.testing.assert_allclose(found, encode(TEXTS, normalize_embeddings=True), atol=1e-5)


def test_the_pooling_survives_a_url_an_adapter_and_a_resume(train, tiny, tmp_path):
    start = shutil.copytree(tiny.model("bert"), tmp_path / "start")
    SentenceEncoder(pooling="cls").save(start, 16, 32)
    options = {"model": start, "max_steps": 2, "save_steps": 1, "lora_rank": 2}
    run = train("embedding", **options)
    expected = vectors(run)
    train("embedding", **options, output_dir=rewind(run, 1).folder)
    adapter = isotrain.export(run, tmp_path / "adapter", adapter_only=True)
    remote = train("embedding", **options, output_dir="memory://embedding").result.model_dir
    for model in (run, adapter, remote):
        np.testing.assert_allclose(vectors(model), expected, atol=1e-6)
    (run.model / "modules.json").unlink()
    assert abs(vectors(run) - expected).max() > 0.01
    SentenceEncoder(pooling="max").save(start, 16, 32)
    with pytest.raises(InputError, match="pooling was cls, now max"):
        train("embedding", **options, output_dir=rewind(run, 1).folder)


@pytest.mark.parametrize(
    ("family", "more", "task"),
    [
        ("bert", "is_dup", "classification"),
        ("t5", "is_dup", "classification"),
        ("llama", "answer", "sft"),
    ],
)
def test_data_that_another_task_takes_stays_with_it(tiny, family, more, task):
    rows = [{"question": f"w1 w{n} w2", "positive": f"w3 w4 w{n}", more: n % 2} for n in range(12)]
    assert f"Task: {task}," in isotrain.dry_run(model=tiny.model(family), train_data=rows)


def test_a_model_that_isotrain_cant_reproduce_is_refused(train, tiny, tmp_path):
    start = shutil.copytree(tiny.model("bert"), tmp_path / "start")
    SentenceEncoder().save(start, 16, 32)
    (start / "1_Pooling/config.json").unlink()
    with pytest.raises(InputError, match=r"1_Pooling/config.json of .* is missing"):
        train("embedding", model=start)
    modules = json.loads((start / "modules.json").read_text())
    modules.append({"path": "3_Dense", "type": "sentence_transformers.models.Dense"})
    (start / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match="has a Dense module"):
        train("embedding", model=start)


def test_bad_rows_and_options_are_named(train, tiny, capsys):
    rows = make_rows("embedding", 6)
    run = train("embedding", train_data=[*rows, {"query": "w1", "positive": ""}], max_steps=1)
    assert "1 row skipped for having no query or no positive" in capsys.readouterr().err
    with pytest.raises(InputError, match="whether to embed 'query' or 'positive'"):
        isotrain.predict(run, rows)
    assert vectors(run, rows, positive_column="positive").shape == (6, 16)
    with pytest.raises(InputError, match="has 2 positive passages"):
        train("embedding", train_data=[{"query": "w1 w2", "pos": ["w1 w3", "w4 w5"]}])
    with pytest.raises(InputError, match="Raise --global-batch-size"):
        train("embedding", global_batch_size=1)
    with pytest.raises(InputError, match="--similarity-scale is for embedding"):
        train("classification", similarity_scale=5)
