import pytest

from isotrain import InputError
from isotrain.config.recipe import Recipe
from isotrain.data.sources import open_table
from isotrain.models.source import fetch
from isotrain.workloads.text.tasks.choosing import task_for_training
from isotrain.workloads.text.tasks.guessing import ColumnGuesser

TEXT = [f"some words in row {number}" for number in range(30)]
CLASSES = ["a", "b", "c"] * 10
CHAT = [[{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]] * 30


def choose(tiny, family, columns, **options):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    recipe = Recipe(model=tiny.model(family), train_data=rows, **options)
    source = fetch(recipe.model, weights=False, option="--model")
    guesser = ColumnGuesser(open_table(rows), recipe.named_columns())
    task = task_for_training(recipe, source, source, guesser)
    return task.name, list(task.settings.columns.values())


@pytest.mark.parametrize(
    ("family", "columns", "task", "chosen"),
    [
        ("bert", {"Category ": CLASSES, "TEXT": TEXT}, "classification", ["TEXT", "Category "]),
        (
            "bert",
            {"nr": range(30), "frage": TEXT, "art": CLASSES},
            "classification",
            ["frage", "art"],
        ),
        ("bert", {"text": TEXT, "label": [0, 1, 2] * 10}, "classification", None),
        ("bert", {"text": TEXT, "label": ["0.0", "1.0"] * 15}, "classification", None),
        ("bert", {"premise": TEXT, "hypothesis": TEXT, "label": CLASSES}, "classification", None),
        ("bert", {"a": TEXT, "b": TEXT, "c": ["2,5", "3"] * 15}, "regression", None),
        ("bert", {"text": TEXT * 99, "score": [0] * 2969 + [0.5]}, "regression", None),
        ("bert", {"tokens": [["w1"]] * 30, "ner_tags": [["O"]] * 30}, "token-classification", None),
        ("gpt2", {"text": TEXT, "label": CLASSES}, "classification", None),
        ("gpt2", {"text": TEXT, "source": CLASSES}, "causal-lm", ["text"]),
        ("gpt2", {"question": TEXT, "answer": CLASSES}, "sft", None),
        ("gpt2", {"instruction": TEXT, "output": TEXT, "input": TEXT}, "sft", None),
        ("gpt2", {"id": range(30), "dialogue": CHAT}, "sft", ["dialogue"]),
    ],
)
def test_a_plain_task_and_its_columns_are_inferred(tiny, family, columns, task, chosen):
    assert choose(tiny, family, columns) == (task, chosen or list(columns))


def test_named_columns_win(tiny):
    columns = {"text": TEXT, "title": TEXT, "label": CLASSES, "mood": CLASSES}
    chosen = choose(tiny, "bert", columns, text_column="title", label_column="mood")
    assert chosen == ("classification", ["title", "mood"])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": TEXT, "target": range(0, 3000, 100)}, {}, "classes or amounts. Set --task"),
        (
            {"a": TEXT, "b": TEXT, "c": TEXT, "label": CLASSES},
            {},
            "'a' or 'b' or 'c'.*--text-column",
        ),
        ({"text": TEXT, "x": CLASSES, "y": CLASSES}, {"task": "classification"}, "--label-column"),
        (
            {"text": TEXT, "label": CLASSES, "x": TEXT},
            {"task": "classification", "prompt_column": "x"},
            "--prompt-column has no use here",
        ),
    ],
)
def test_what_is_not_plain_names_the_option_that_settles_it(tiny, columns, options, message):
    with pytest.raises(InputError, match=message):
        choose(tiny, "bert", columns, **options)
