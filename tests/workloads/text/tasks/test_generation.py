"""`predict` gives what the stock model's `generate` gives."""

import json
import shutil

import pytest
import torch
import transformers

import isotrain
from isotrain import InputError
from tests.support.tiny import byte_tokenizer

TEMPLATE = (
    "{{ strftime_now('%Y')[:0] }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
PROMPTS = ["w1", "w2 w3 w4 w5 w6 w7", "w8 w9", "w10 w11 w12"]


def copy_of(model, folder, name, **settings):
    shutil.copytree(model, folder)
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def stock(folder, inputs, **options):
    """One prompt at a time, without the stop token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    stops = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    texts = []
    for given in inputs:
        if isinstance(given, str):
            ids = tokenizer(given, return_tensors="pt")
        else:
            ids = tokenizer.apply_chat_template(
                given, add_generation_prompt=True, return_tensors="pt", **options
            )
        output = model.generate(**ids, max_new_tokens=12, do_sample=False, tokenizer=tokenizer)
        new = output[0, ids["input_ids"].shape[1] :].tolist()
        texts.append(tokenizer.decode(new[:-1] if new[-1] in stops else new))
    return texts


def predicted(folder, rows, **options):
    answers = isotrain.predict(folder, rows, max_new_tokens=12, **options)
    return [row["prediction"] for row in answers]


@pytest.fixture(scope="module")
def usual(tiny):
    """What the model writes with no settings, and the id of one token in the middle of that."""
    texts = stock(tiny.model("gpt2"), PROMPTS)
    return texts, transformers.AutoTokenizer.from_pretrained(tiny.model("gpt2"))(
        texts[1]
    ).input_ids[3]


@pytest.mark.parametrize(
    "setting",
    [
        *("eos_token_id", "repetition_penalty", "no_repeat_ngram_size"),
        *("suppress_tokens", "num_beams"),
    ],
)
def test_prediction_follows_the_models_generation_config(tiny, tmp_path, usual, setting):
    texts, token = usual
    value = {
        "eos_token_id": [0, token],
        "repetition_penalty": 3.0,
        "no_repeat_ngram_size": 1,
        "suppress_tokens": [token],
        "num_beams": 3,
    }[setting]
    settings = {setting: value, "do_sample": True, "temperature": 0.7, "_from_model_config": False}
    folder = copy_of(tiny.model("gpt2"), tmp_path / "model", "generation_config.json", **settings)
    expected = stock(folder, PROMPTS)
    assert expected != texts
    assert predicted(folder, PROMPTS) == expected


def test_prediction_stops_after_the_models_stop_strings(tmp_path):
    tokenizer = byte_tokenizer()
    size = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": len(tokenizer)}
    stop = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, **stop))
    bias = [[tokenizer("x").input_ids, 100.0]]
    model.generation_config = transformers.GenerationConfig(
        stop_strings=["xxx"], sequence_bias=bias, **stop
    )
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert predicted(tmp_path, ["a", "a x"]) == stock(tmp_path, ["a", "a x"]) == ["xxx", "xx"]


@pytest.mark.parametrize("task", ["sft", "causal-lm"])
def test_special_tokens_in_an_answer_are_kept(tiny, tmp_path, task):
    # Token 1 is <start>, which is special and doesn't stop the model.
    settings = {"sequence_bias": [[[1], 100.0]], "_from_model_config": False}
    folder = copy_of(tiny.model("gpt2"), tmp_path / "model", "generation_config.json", **settings)
    assert predicted(folder, ["w1"], task=task) == ["<start>" * 12]


def test_a_chat_is_answered_with_its_tools_and_results(tiny, tmp_path):
    folder = shutil.copytree(tiny.model("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tools = [{"type": "function", "function": {"name": "w7"}}]
    chats = [[{"role": "user", "content": p}, {"role": "tool", "content": "w3"}] for p in PROMPTS]
    expected = stock(folder, chats, tools=tools)
    assert expected != stock(folder, chats)
    assert predicted(folder, [{"messages": chat, "tools": tools} for chat in chats]) == expected


def test_what_the_template_drops_from_a_prompt_is_named(tiny, capsys):
    row = {"prompt": "w1", "tools": [{"name": "w7"}]}
    template = TEMPLATE.replace("t.function.name", "''")
    predicted(tiny.model("llama"), [row], task="sft", chat_template=template)
    assert "1 row with tools that the chat template drops" in capsys.readouterr().err


@pytest.mark.parametrize("setting", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_decoder_that_sees_its_targets_is_refused(tiny, tmp_path, setting):
    folder = copy_of(tiny.model("gemma"), tmp_path / "model", "config.json", **setting)
    cause = f"sets {next(iter(setting))} to .* see the tokens that it must predict"
    for task in ("sft", "causal-lm"):
        with pytest.raises(InputError, match=cause):
            isotrain.dry_run(model=folder, train_data=tiny.data(task))
    with pytest.raises(InputError, match=cause):
        isotrain.evaluate(folder, tiny.data("causal-lm"))
