"""Added and untrained tokens are learnt, under LoRA too."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import isotrain
from isotrain.config.registry import STRATEGIES
from isotrain.models.tokens import untrained_rows
from tests.support.runs import as_first_release, assert_same_run, rewind
from tests.support.tiny import byte_tokenizer, make_rows, text_tokenizer, write_rows
from tests.support.variants import (
    END,
    TURN,
    assert_exports_are_the_trained_model,
    blank_end_token,
    save_model,
    trained_names,
)

EMBEDDINGS = "model.embed_tokens.weight"
ROWS = len(text_tokenizer())


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    """By whether its tables are tied, a model whose end token has blank embeddings."""
    return {
        tied: save_model(
            tmp_path_factory.mktemp("blank"), edit=blank_end_token, tie_word_embeddings=tied
        )
        for tied in (False, True)
    }


@pytest.fixture
def tagged(tmp_path):
    rows = [row | {"completion": f"<a>{row['completion']}<b>"} for row in make_rows("sft", 9)]
    return write_rows(tmp_path / "tagged.jsonl", rows)


def changed_rows(base, run, name):
    before, after = load_file(base / "model.safetensors")[name], run.weights[name]
    return (before != after[: len(before)]).any(1).nonzero().flatten().tolist()


def test_blank_rows_and_copies_are_found_and_trained_rows_are_not():
    table = torch.randn(500, 300, generator=torch.Generator().manual_seed(0))
    table[1], table[2], table[3] = 0, table[2] * 1e-3, table[3] * 0.3
    table[10] = table[11]
    table[20] = table[21] + 0.01 * table[22]
    table[30] = table[31] + 0.2 * table[32]
    blank, copies = untrained_rows(table, {1, 2, 3, 10, 20, 30, 40}, special={20, 30, 40, 50})
    assert (blank, copies) == ({1, 2}, {10, 20})


@pytest.mark.parametrize("tied", [False, True])
def test_lora_learns_to_stop_with_a_blank_stop_token(train, blank, tmp_path, tied):
    rows = [{"prompt": f"w{n}", "completion": "w30 w31"} for n in range(7)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = {"optimizer": "adamw", "learning_rate": 0.03, "max_steps": 30, "max_grad_norm": 1}
    options |= {"train_data": data, "eval_data": data, "eval_steps": 30, "min_micro_batches": 1}
    run = train("sft", model=blank[tied], lora_rank=2, **options)
    assert isotrain.predict(run, text="w3", max_new_tokens=8)["prediction"] == "w30 w31"
    for name in [EMBEDDINGS] if tied else [EMBEDDINGS, "lm_head.weight"]:
        assert changed_rows(blank[tied], run, name) == [END]
    assert_exports_are_the_trained_model(run, data)
    assert (run.folder / "adapter" / "generation_config.json").is_file()


def test_only_untrained_tokens_that_the_data_has_are_announced(tiny, tmp_path):
    def edit(model):
        model.lm_head.weight[END] = model.lm_head.weight[TURN]

    options = {"train_data": tiny.data("sft"), "model": save_model(tmp_path, edit=edit)}
    report = isotrain.dry_run(lora_rank=2, **options)
    assert "embeddings of '<end>' look untrained. LoRA trains the embeddings of '<end>'" in report
    assert "may not learn '<end>'" in isotrain.dry_run(freeze="lm_head", **options)
    assert "embeddings" not in isotrain.dry_run(**options)
    clean = isotrain.dry_run(lora_rank=2, **options | {"model": tiny.model("llama")})
    assert "embeddings" not in clean
    assert "LoRA" not in clean


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"lora_rank": 2},
        {"lora_rank": 2, "lora_targets": "q_proj,lm_head"},
        pytest.param({"freeze": "layers.0"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_are_learnt_and_exported(train, blank, tagged, tmp_path, tied, changes):
    options = {"train_data": tagged, "eval_data": tagged, "max_steps": 3, "save_steps": 1}
    options |= {"model": blank[tied], "add_tokens": "<a>,<b>", "keep_checkpoints": 3}
    options = train.options("sft", **options | changes)
    run = train("sft", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    assert tokenizer.encode("<a><b>", add_special_tokens=False) == [ROWS, ROWS + 1]
    assert_exports_are_the_trained_model(run, tagged)

    first = load_file(f"{isotrain.export(run.checkpoint(1), tmp_path / 'first')}/model.safetensors")
    for name in {EMBEDDINGS, "lm_head.weight"} & first.keys():
        assert (first[name][ROWS:] != run.weights[name][ROWS:]).any(1).tolist() == [True, True]
    expected = run.model_bytes
    rewind(run, 1)
    assert train("sft", **options).model_bytes == expected


def test_a_tokenizer_that_extends_the_models_grows_its_embeddings(train, tiny, tagged, tmp_path):
    tokenizer = text_tokenizer(start_token=True)
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    options = {"train_data": tagged, "max_steps": 1, "learning_rate": 0}
    run = train("sft", tokenizer=tmp_path / "tokenizer", **options)
    assert run.model_bytes == train("sft", add_tokens=["<a>", "<b>"], **options).model_bytes
    assert changed_rows(tiny.model("llama"), run, EMBEDDINGS) == []
    old, new = run.weights[EMBEDDINGS].split([ROWS, 2])
    assert (new - old.mean(0)).abs().max() < 0.5 * old.std()
    assert not torch.equal(*new)


def test_added_tokens_take_spare_rows_before_the_table_grows(train, tagged, tmp_path):
    base = save_model(tmp_path / "base", vocab_size=ROWS + 5)
    run = train(
        "sft", model=base, train_data=tagged, add_tokens="<a>,<b>", lora_rank=2, max_steps=1
    )
    assert len(run.weights[EMBEDDINGS]) == ROWS + 5
    assert changed_rows(base, run, EMBEDDINGS) == [ROWS, ROWS + 1]


def test_a_classifier_learns_added_tokens_under_lora(train, tmp_path):
    rows = [{"text": f"w1 [E{n % 2}]", "label": "ab"[n % 2]} for n in range(6)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = {"train_data": data, "eval_data": data, "max_steps": 2, "lora_rank": 2}
    run = train("classification", add_tokens="[E0],[E1]", **options)
    assert any("trainable_tokens" in name for name in trained_names(run))
    (run.model / "config.json").unlink()
    scored = isotrain.evaluate(run.folder / "adapter", data)
    assert scored["loss"] == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


def test_tokens_that_the_data_lacks_and_a_tokenizer_that_does_not_fit_are_named(tiny, tagged):
    options = {"model": tiny.model("llama"), "train_data": tagged}
    report = isotrain.dry_run(add_tokens="<a>,<c>", **options)
    assert "2 new tokens: '<a>' and '<c>'" in report
    assert "never has '<c>'. Check --add-tokens" in report
    options |= {"train_data": tiny.data("causal-lm"), "tokenizer": tiny.model("bert")}
    assert "--tokenizer numbers tokens differently" in isotrain.dry_run(**options)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_tokens_train_the_same_under_every_strategy(train, blank, tagged, strategy, tied):
    options = {"model": blank[tied], "train_data": tagged, "add_tokens": "<a>,<b>"}
    options |= {"lora_rank": 2, "max_steps": 3}
    assert_same_run(train("sft", workers=2, strategy=strategy, **options), train("sft", **options))


@pytest.mark.slow
def test_tokens_train_to_the_same_bytes_with_exact(train, blank, tagged):
    options = {"model": blank[True], "train_data": tagged, "add_tokens": "<a>,<b>", "exact": True}
    options |= {"lora_rank": 2, "max_steps": 3, "precision": "bf16"}
    assert train("sft", workers=2, **options).model_bytes == train("sft", **options).model_bytes


def test_a_run_that_stores_no_plan_resumes_and_exports_without_token_rows(train, blank, tmp_path):
    options = train.options("sft", model=blank[False], lora_rank=2, max_steps=2, save_steps=1)
    with as_first_release(options["output_dir"]):
        run = train("sft", **options)
    expected = run.model_bytes
    assert changed_rows(blank[False], run, EMBEDDINGS) == []
    isotrain.export(run, tmp_path / "exported")
    assert (tmp_path / "exported" / "model.safetensors").read_bytes() == expected
    rewind(run, 1)
    assert train("sft", **options).model_bytes == expected


@pytest.mark.parametrize(("before", "after"), [("<a>", None), (None, "<a>"), ("<a>", "<b>")])
def test_a_resume_refuses_other_added_tokens(train, before, after):
    options = train.options("sft", max_steps=1)
    train("sft", add_tokens=before, **options)
    with pytest.raises(isotrain.InputError, match="--add-tokens was"):
        train("sft", add_tokens=after, **options)


@pytest.fixture
def with_bytes(tmp_path):
    """A model whose byte-level tokenizer has the token "ab", but splits "abc" after the "a"."""
    tokenizer = byte_tokenizer(merges=[("b", "c"), ("a", "b")])
    size = {"n_embd": 4, "n_layer": 1, "n_head": 1, "vocab_size": len(tokenizer)}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**size)).save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    return {"model": tmp_path / "m", "train_data": [{"prompt": "ab", "completion": "abc"}]}


@pytest.mark.parametrize("token", ["<città>", "ü", ""])
def test_a_token_that_the_tokenizer_would_garble_is_refused(with_bytes, token):
    with pytest.raises(isotrain.InputError, match=f"--add-tokens can't add {token!r}"):
        isotrain.dry_run(**with_bytes, add_tokens=[token])


def test_naming_a_known_token_does_not_change_how_other_words_split(with_bytes, tmp_path):
    isotrain.train(**with_bytes, add_tokens=["ab"], max_steps=1, output_dir=tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert tokenizer.tokenize("abc") == ["a", "bc"]


def test_a_token_that_an_earlier_run_added_and_never_saw_is_learnt(train, blank, tagged):
    first = train("sft", model=blank[False], add_tokens="<a>,<b>", max_steps=1)
    second = train("sft", model=first.model, train_data=tagged, lora_rank=2, max_steps=2)
    assert {ROWS, ROWS + 1} <= set(changed_rows(first.model, second, EMBEDDINGS))
