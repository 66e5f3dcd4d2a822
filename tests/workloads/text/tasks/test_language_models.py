import json
import shutil

import numpy as np
import pytest
import transformers

import isotrain
from isotrain import InputError
from isotrain.config.commands import TrainOptions
from isotrain.config.layout import Placement
from isotrain.data.sources import open_table
from isotrain.data.views import Roles
from isotrain.workers.in_process import InProcessLauncher
from isotrain.workloads.text.inputs import open_inputs
from isotrain.workloads.text.tokenized import tokenize_all
from tests.support.runs import assert_same_run
from tests.support.tiny import make_rows

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content }}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def encode(model, rows, **options):
    """The task, and the examples that it makes of `rows`."""
    settings = TrainOptions(model=model, train_data=rows, **options)
    inputs = open_inputs(settings, print)
    cache = tokenize_all(inputs, InProcessLauncher(Placement()), settings, print).train[""]
    return inputs.task, cache.read(np.arange(len(cache)))


def shown(model, rows, **options):
    task, examples = encode(model, rows, **options)
    return [task.describe_example(example) for example in examples]


@pytest.mark.parametrize(("family", "start"), [("gpt2", ""), ("llama", "<start>")])
def test_documents_are_joined_and_cut_into_blocks_that_lose_nothing(tiny, family, start):
    texts = [row["text"] for row in make_rows("causal-lm", 2500)] + ["w1 " * 300]
    task, blocks = encode(tiny.model(family), texts, max_length=50)
    joined = np.concatenate([block["input_ids"] for block in blocks]).tolist()
    assert task.tokenizer.decode(joined) == "".join(f"{start}{text}<end>" for text in texts)
    assert {len(block["input_ids"]) for block in blocks[:-1]} == {50}


@pytest.mark.parametrize("task", ["causal-lm", "sft"])
def test_without_a_padding_token_a_model_still_learns_to_stop(train, tiny, task):
    pairs = {"w1": " w5 w6", "w2": " w7 w8", "w3": " w9 w1", "w4": " w5 w5"}
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs.items()]
    if task == "causal-lm":
        rows = [prompt + answer for prompt, answer in pairs.items()]
    options = {"optimizer": "adamw", "learning_rate": 0.02, "max_steps": 60}
    options |= {"max_length": 4} if task == "causal-lm" else {}
    run = train(task, model=tiny.model("gpt2"), train_data=rows, min_micro_batches=1, **options)
    answers = isotrain.predict(run, list(pairs), max_new_tokens=20)
    assert [row["prediction"] for row in answers] == list(pairs.values())
    if task == "sft":
        generator = transformers.pipeline("text-generation", str(run.model))
        reply = generator(chat("w2"), max_new_tokens=20, do_sample=False)[0]["generated_text"]
        assert reply[-1]["content"] == " w7 w8"


def test_from_scratch_takes_another_tokenizer_and_needs_no_weights(train, tiny, tmp_path):
    transformers.AutoConfig.from_pretrained(tiny.model("llama")).save_pretrained(
        tmp_path / "config"
    )
    options = {"model": tmp_path / "config", "tokenizer": tiny.model("bert"), "from_scratch": True}
    run = train("causal-lm", max_steps=2, **options)
    generator = transformers.pipeline("text-generation", str(run.model))
    assert generator.model.config.vocab_size == len(generator.tokenizer) == 47
    assert generator.model.generation_config.eos_token_id == [generator.tokenizer.sep_token_id]


def test_one_dialogue_is_the_same_in_every_format(tiny):
    sharegpt = [{"from": "human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat("w1 w2", "w3")]
    alpaca = {"instruction": "w1 w2", "output": "w3"}
    for rows in (
        [{"messages": chat("w1 w2", "w3")}, {"messages": parts}],
        [{"messages": json.dumps(chat("w1 w2", "w3"))}],
        [{"conversations": sharegpt}],
        [{"prompt": "w1 w2", "completion": "w3"}],
        [{"prompt": chat("w1 w2"), "completion": chat("", "w3")[1:]}],
        [alpaca, alpaca | {"input": None}, alpaca | {"input": ""}],
    ):
        expected = ["<start>user\nw1 w2<turn>\nassistant\n⟦w3<turn>⟧"] * len(rows)
        assert shown(tiny.model("llama"), rows, chat_template=TEMPLATE) == expected


def test_alpacas_optional_fields_are_all_used(tiny):
    row = {"instruction": "w1", "input": "w2", "output": "w3", "system": "w4"}
    assert shown(tiny.model("gpt2"), [row | {"history": [["w5", "w6"]]}]) == [
        "System:\nw4\nUser:\nw5\nAssistant:\n⟦w6<end>⟧\nUser:\nw1\n\nw2\nAssistant:\n⟦w3<end>⟧"
    ]


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "asistant", "content": "w2"}, "unknown role.*system, user.*mean 'assistant'"),
        ({"role": "assistant"}, 'needs "role" and "content"'),
        ({"role": "assistant", "content": None, "tool_calls": [{}]}, "not a tool call"),
    ],
)
def test_a_bad_message_is_placed(tiny, message, error):
    rows = [{"messages": chat("w1", "w2")}, {"messages": [*chat("w1"), message]}]
    with pytest.raises(InputError, match=f"row 2, message 2: .*{error}"):
        encode(tiny.model("gpt2"), rows)


def test_both_answers_are_supervised_and_prediction_builds_the_same_prompt(tiny, tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    rows = [{"messages": chat("w1", "w2", "w3", "\nw4")}]
    task, (example,) = encode(tiny.model("llama"), rows, chat_template=tmp_path / "template.jinja")
    assert task.describe_example(example) == (
        "<start>user\nw1<turn>\nassistant\n⟦w2<turn>⟧\nuser\nw3<turn>\nassistant\n⟦\nw4<turn>⟧"
    )
    (prompt,) = task.prompts(next(Roles(open_table(rows), task.settings.columns).batches(1)))
    assert prompt.tolist() == example["input_ids"][:-3].tolist()
    assert task.tokenizer.convert_ids_to_tokens(task.stop_ids) == ["<turn>", "<end>"]


def test_an_answer_that_merges_with_its_prompt_in_later_prompts_is_an_example_of_its_own(tiny):
    rows = [{"messages": chat("w1", "\nw2", "w3", "w4")}]
    task, (first, second) = encode(tiny.model("llama"), rows, chat_template=TEMPLATE)
    assert task.describe_example(first) == "<start>user\nw1<turn>\nassistant\n⟦\nw2<turn>⟧"
    stock = task.tokenizer.apply_chat_template(rows[0]["messages"][:3], add_generation_prompt=True)
    assert second["input_ids"][:-2].tolist() == stock["input_ids"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}\n{% endfor %}"
            "{% if add_generation_prompt %}assistant:{% endif %}",
            [
                "user: w1\nassistant:⟦ w2<end>⟧",
                "user: w1\nassistant: w2\nuser: w3\nassistant:⟦ w4<end>⟧",
            ],
            id="trims and has no stop token",
        ),
        pytest.param(
            TEMPLATE.replace(
                "{{ m.content", "{{ '=+' * (loop.last and loop.index is even) + m.content"
            ),
            [
                "<start>user\nw1<turn>\nassistant\n⟦=+w2 <turn>⟧",
                "<start>user\nw1<turn>\nassistant\nw2 <turn>\n"
                "user\nw3<turn>\nassistant\n⟦=+w4<turn>⟧",
            ],
            id="treats the last answer differently",
        ),
    ],
)
def test_answers_are_found_in_awkward_templates(tiny, template, expected):
    rows = [{"messages": chat("w1", "w2 ", "w3", "w4")}]
    assert shown(tiny.model("gpt2"), rows, chat_template=template) == expected


def test_overlong_rows_are_cut_dropped_or_refused(tiny, capsys):
    rows = [{"prompt": "w1", "completion": "w2" + " w3" * count} for count in (0, 20)]
    model, start = tiny.model("gpt2"), "User:\nw1\nAssistant:\n"
    assert shown(model, rows, max_length=11) == [f"{start}⟦w2<end>⟧", f"{start}⟦w2 w3 w3⟧"]
    assert "1 row cut to 11 tokens (the list, row 2)" in capsys.readouterr().out
    assert shown(model, rows, max_length=11, overlong="drop") == [f"{start}⟦w2<end>⟧"]
    with pytest.raises(InputError, match="row 2: the row has 30 tokens and --max-length is 11"):
        shown(model, rows, max_length=11, overlong="error")


def test_rows_whose_answer_is_cut_off_are_counted_and_change_nothing(train, capsys):
    good = [{"prompt": f"w{number}", "completion": "w2 w3"} for number in range(5)]
    bad = [{"prompt": "w1 " * 40, "completion": "w2"}] * 9
    options = {"max_length": 16, "global_batch_size": 2, "epochs": 1}
    run = train("sft", train_data=bad + good, workers=3, **options)
    assert "9 rows skipped for having no answer within --max-length 16" in capsys.readouterr().err
    assert_same_run(run, train("sft", train_data=good, **options))


@pytest.fixture
def with_generation_config(tiny, tmp_path):
    def copy(**settings):
        folder = shutil.copytree(tiny.model("gpt2"), tmp_path / "base")
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return folder

    return copy


def test_a_generation_config_that_cannot_be_saved_does_not_stop_the_export(
    train, with_generation_config
):
    base = with_generation_config(temperature=0.6, top_p=0.9, eos_token_id=3)
    run = train("causal-lm", model=base, max_steps=1)
    assert transformers.GenerationConfig.from_pretrained(run.model).eos_token_id == [0, 3]


def test_an_export_from_scratch_has_no_token_of_the_configs_own_model(
    train, with_generation_config, tmp_path
):
    base = with_generation_config(eos_token_id=3)
    run = train("causal-lm", model=base, from_scratch=True, max_steps=1)
    for folder in (run.model, isotrain.export(run, tmp_path / "again")):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [0]


def test_a_named_text_column_wins_over_one_called_prompt(train):
    run, options = train("causal-lm", max_steps=1), {"max_new_tokens": 3}
    (row,) = isotrain.predict(run, [{"prompt": "w9", "a": "w1 w2"}], text_column="a", **options)
    assert row["prediction"] == isotrain.predict(run, text="w1 w2", **options)["prediction"]
