"""Tool definitions, calls and results, in the forms that datasets have."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import isotrain
from isotrain import InputError
from tests.workloads.text.chat import templates
from tests.workloads.text.chat.turns import (
    TOOLS,
    WEATHER,
    advice,
    assistant,
    call,
    result,
    rows,
    user,
)

ASKED = {"name": "weather", "arguments": {"city": "Oslo"}}
OPENAI = [user("Oslo?"), assistant(None, tool_calls=[call("Oslo")]), result("3"), assistant("Cold")]
DEFINITIONS = f"<tools>{json.dumps(TOOLS)}<turn>"
EXPECTED = (
    f'{DEFINITIONS}<user>Oslo?<turn><assistant>⟦[weather {{"city": "Oslo"}}]<turn>⟧'
    "<tool>3<turn><assistant>⟦Cold<turn>⟧"
)


def sharegpt(*calls, role="function_call"):
    turns = [("human", "Oslo?"), *((role, c) for c in calls), ("observation", "3"), ("gpt", "Cold")]
    turns = [{"from": name, "value": value} for name, value in turns]
    return [{"conversations": turns, "tools": json.dumps([WEATHER])}]


def with_call(turn, answer=OPENAI[2], **columns):
    return rows(OPENAI[0], turn, answer, OPENAI[3], **columns or {"tools": TOOLS})


FORMS = {
    "openai": rows(*OPENAI, tools=TOOLS),
    "transformers": with_call({"role": "assistant", "tool_calls": [{"function": ASKED}]}),
    "flat call": with_call(assistant("", tool_calls=[ASKED])),
    "calls as text": with_call(assistant("", tool_calls=json.dumps([ASKED]))),
    "functions": with_call(
        assistant(None, function_call=call("Oslo")["function"]),
        {"role": "function", "name": "weather", "content": "3"},
        functions=[WEATHER],
    ),
    **{
        key: with_call(assistant("", tool_calls=[{"name": "weather", key: {"city": "Oslo"}}]))
        for key in ("args", "input", "params")
    },
    "input_schema": rows(
        *OPENAI, tools=[{k.replace("parameters", "input_schema"): v for k, v in WEATHER.items()}]
    ),
    "pandas": [{"messages": str(OPENAI), "tools": str(TOOLS)}],
    "sharegpt": sharegpt(json.dumps(ASKED)),
    "sharegpt list": sharegpt(json.dumps([ASKED])),
    "sharegpt tags": sharegpt(f"<tool_call>\n{json.dumps(ASKED)}\n</tool_call>"),
    "tool_call role": sharegpt(json.dumps(ASKED), role="tool_call"),
}


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_learnt_and_results_are_not(prepare, form):
    done = prepare(FORMS[form])
    assert done.shown == [EXPECTED]
    assert not done.warnings


def test_chats_with_tools_read_the_same_from_csv(prepare, tmp_path):
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "tools"], [json.dumps(OPENAI), json.dumps(TOOLS)]])
    assert prepare(tmp_path / "chats.csv").shown == [EXPECTED]


def test_the_nulls_that_parquet_adds_are_not_learnt(prepare, tmp_path):
    clock = {"name": "clock", "description": "Get the time.", "parameters": {"type": "object"}}
    clock["parameters"]["properties"] = {"zone": {"type": "string"}}
    data = [
        *with_call(assistant("", tool_calls=[ASKED]), tools=[WEATHER]),
        *with_call(
            assistant("", tool_calls=[{"name": "clock", "arguments": {"zone": "CET"}}]),
            tools=[clock],
        ),
    ]
    pq.write_table(pa.Table.from_pylist(data), tmp_path / "chats.parquet")
    assert prepare(tmp_path / "chats.parquet").shown == prepare(data).shown


def test_a_null_argument_in_json_is_learnt(prepare):
    turn = assistant("", tool_calls=[{"name": "weather", "arguments": {"city": None}}])
    assert '⟦[weather {"city": null}]' in prepare(with_call(turn)).shown[0]


def test_sharegpts_calls_in_a_row_are_one_answer(prepare):
    (shown,) = prepare(sharegpt(json.dumps(ASKED), json.dumps(ASKED))).shown
    assert shown == EXPECTED.replace("⟦[", '⟦[weather {"city": "Oslo"}][')


def test_reasoning_before_a_sharegpt_call_is_learnt(prepare):
    (shown,) = prepare(sharegpt(f"<think>Ask.</think>\n{json.dumps(ASKED)}")).shown
    assert shown == EXPECTED.replace("⟦[", "⟦<think>Ask.</think>[")


@pytest.mark.parametrize("content", [{"type": "rain", "mm": 3}, [{"mm": 3}], [1, 2]], ids=str)
def test_a_result_that_is_data_is_written_as_json(prepare, content):
    (shown,) = prepare(with_call(OPENAI[1], result(content))).shown
    assert f"<tool>{json.dumps(content)}<turn>" in shown


@pytest.mark.parametrize("form", ["openai", "sharegpt"])
def test_a_template_that_takes_arguments_as_text_gets_them_so(prepare, form):
    assert prepare(FORMS[form], templates.ARGUMENTS_AS_TEXT).shown == [EXPECTED]


def test_a_template_that_needs_short_ids_gets_ids_that_still_pair_up(prepare):
    calls = assistant(None, tool_calls=[call("Oslo", "first"), call("Rome", "second")])
    chat = rows(user("a"), calls, result("30", "second"), result("3", "first"), assistant("b"))
    (shown,) = prepare(chat, templates.SHORT_IDS).shown
    assert "⟦#call00001 #call00002 [" in shown
    assert "<tool>#call00002 30<turn><tool>#call00001 3<turn>" in shown
    assert "<tool>#call00001 3<turn>" in prepare(FORMS["sharegpt"], templates.SHORT_IDS).shown[0]


def test_a_call_ends_with_its_own_stop_token_where_the_template_has_one(prepare):
    done = prepare(FORMS["openai"], templates.CALLS_HAVE_OWN_STOP)
    assert done.shown == [EXPECTED.replace("]<turn>⟧", "]<call>⟧")]
    stops = done.task.tokenizer.convert_ids_to_tokens(done.task.stop_ids)
    assert stops == ["<turn>", "<call>", "<end>"]


def test_a_result_that_the_template_escapes_is_not_taken_for_lost(prepare):
    assert not prepare(
        with_call(OPENAI[1], result('"Tromsø"\n3')), templates.ESCAPES_RESULTS
    ).warnings


def test_definitions_that_the_template_drops_are_named(prepare):
    done = prepare(FORMS["openai"], templates.NO_DEFINITIONS)
    assert "1 row with tools that the chat template drops" in done.said


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        (templates.TEXT_ONLY, "a tool call"),
        (templates.FIRST_CALL_ONLY, "a tool call"),
        (templates.NO_RESULTS, "a tool's result"),
    ],
    ids=["calls", "second call", "results"],
)
def test_a_template_that_loses_calls_or_results_is_refused_with_one_that_works(
    prepare, template, lost
):
    data = with_call(assistant(None, tool_calls=[call("Oslo"), call("Rome")]))
    with pytest.raises(InputError, match=f"row 1: the chat template leaves out {lost}") as error:
        prepare(data, template)
    done = prepare(data, **advice(error))
    assert not done.warnings
    assert f"⟦<tool_call>\n{json.dumps(ASKED)}\n</tool_call>\n<tool_call>" in done.shown[0]


def test_a_model_without_a_template_learns_calls_too(prepare):
    (shown,) = prepare(FORMS["sharegpt"], None).shown
    assert json.dumps(WEATHER) in shown
    assert shown.endswith(
        f"User:\nOslo?\nAssistant:\n⟦<tool_call>\n{json.dumps(ASKED)}\n</tool_call><end>⟧\n"
        "Tool:\n3\nAssistant:\n⟦Cold<end>⟧"
    )


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (sharegpt("weather(Oslo)"), "message 2: .* is not a tool call"),
        (sharegpt('{"name": "weather", "arguments": "Oslo"}'), "message 2: .*not a JSON object"),
        (sharegpt('{"name": "weather", "with": {"city": "Oslo"}}'), "'with' but no arguments"),
        ([{"messages": str(OPENAI).replace("}, {", "}\n {")}], "row 1: .* not valid JSON"),
        (rows(*OPENAI, tools="weather"), "row 1: 'weather' is not a tool definition"),
    ],
)
def test_a_broken_call_or_definition_is_placed(prepare, data, error):
    with pytest.raises(InputError, match=error):
        prepare(data)


def test_a_column_of_other_tools_is_only_named(prepare):
    done = prepare([{"prompt": "Hang a shelf", "completion": "Drill.", "tools": "drill, level"}])
    assert "'tools' is not used" in done.said


def test_parquets_nulls_are_not_learnt_in_a_completion_either(prepare, tmp_path):
    calls = [ASKED, {"name": "clock", "arguments": {"zone": "CET"}}]
    data = [{"prompt": [user("a")], "completion": [assistant("", tool_calls=[c])]} for c in calls]
    pq.write_table(pa.Table.from_pylist(data), tmp_path / "chats.parquet")
    assert prepare(tmp_path / "chats.parquet").shown == prepare(data).shown


def test_a_calls_other_fields_are_named(prepare):
    done = prepare(with_call(assistant("", tool_calls=[ASKED | {"mood": "calm"}])))
    assert done.shown == [EXPECTED]
    assert "with the field 'mood', which the chat template doesn't use" in done.said


def test_tools_that_only_a_late_row_has_are_used(prepare):
    row = {"prompt": "a", "completion": "b"}
    assert prepare([row] * 1001 + [row | {"tools": TOOLS}]).shown[-1].startswith(DEFINITIONS)


def test_a_prompt_whose_call_the_template_drops_is_refused(byte_model):
    with pytest.raises(InputError, match="leaves out a tool call"):
        isotrain.predict(byte_model, rows(*OPENAI[:3]), chat_template=templates.TEXT_ONLY)
