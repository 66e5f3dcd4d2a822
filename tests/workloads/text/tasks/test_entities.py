"""Entities are found in every common tag scheme, and agree with seqeval's."""

import random

import pytest
import seqeval.metrics
from seqeval import scheme as strict
from seqeval.metrics.sequence_labeling import get_entities

import isotrain
from isotrain.workloads.text.tasks.entities import TagScheme
from tests.support.tiny import make_rows

FORMS = ["{letter}-{kind}", "{kind}-{letter}", "{letter}"]
KINDS = ["PER", "creative-work"]
LETTERS = {"IOB1": "BI", "IOB2": "BI", "IOE1": "IE", "IOE2": "IE", "IOBES": "BIES", "BILOU": "BILU"}


def found(scheme, tags):
    return [(entity.type, entity.start, entity.stop - 1) for entity in scheme.entities(tags)]


def tag_set(form, letters):
    return ["O", *(form.format(letter=letter, kind=kind) for letter in letters for kind in KINDS)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("letters", ["I", "BI", "IE", "BIES"])
def test_any_sequence_of_tags_has_seqevals_entities(form, letters):
    generator, tags = random.Random(0), tag_set(form, letters)
    for _ in range(300):
        sentence = generator.choices(tags, k=generator.randint(1, 8))
        assert found(TagScheme(tags), sentence) == get_entities(sentence, suffix=form == FORMS[1])


def letters_of(name, length, after_same, before_same):
    inside = "I" * (length - 1)
    return {
        "IOB1": ("B" if after_same else "I") + inside,
        "IOB2": "B" + inside,
        "IOE1": inside + ("E" if before_same else "I"),
        "IOE2": inside + "E",
        "IOBES": f"B{inside[1:]}E" if inside else "S",
        "BILOU": f"B{inside[1:]}L" if inside else "U",
    }[name]


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("name", LETTERS)
def test_well_formed_tags_give_back_the_entities_that_they_were_made_from(name, form):
    generator, scheme = random.Random(0), TagScheme(tag_set(form, LETTERS[name]))
    for _ in range(200):
        kinds, tags, expected = [None, *generator.choices([None, *KINDS], k=5), None], [], []
        for before, kind, after in zip(kinds, kinds[1:], kinds[2:], strict=False):
            letters = letters_of(name, generator.randint(1, 3), before == kind, after == kind)
            expected += [(kind, len(tags), len(tags) + len(letters) - 1)] if kind else []
            tags += [form.format(letter=letter, kind=kind) if kind else "O" for letter in letters]
        assert found(scheme, tags) == expected
        if not name.endswith("1"):  # seqeval's strict mode misses some entities in IOB1 and IOE1.
            theirs = strict.Tokens(tags, getattr(strict, name), suffix=form == FORMS[1]).entities
            assert expected == [(entity.tag, entity.start, entity.end - 1) for entity in theirs]


@pytest.mark.parametrize(
    ("tags", "types"),
    [
        ("B I I O B", "_ _"),
        ("B M E O S", "_ _"),
        ("b i i o b", "_ _"),
        ("B-PER M-PER E-PER O S-LOC", "PER LOC"),
        ("B-PER M-PER E-PER O W-LOC", "PER LOC"),
        ("B_PER I_PER I_PER O B_NEW_TOWN", "PER NEW_TOWN"),
        ("b-per i-per i-per o b-loc", "per loc"),
        ("PER_B PER_I PER_I O LOC_B", "PER LOC"),
        ("B-PER I-PER I-PER 0 B-LOC", "PER LOC"),
        ("B-PER I-PER I-PER Other B-LOC", "PER LOC"),
        ("B-PER I-PER I-PER O OTHER", "PER OTHER"),
        ("PER PER PER O LOC", "PER LOC"),
        ("INST INST INST O E-MAIL", "INST E-MAIL"),
    ],
)
def test_a_name_of_three_words_and_a_place_are_two_entities(tags, types):
    first, second = types.split()
    assert found(TagScheme(set(tags.split())), tags.split()) == [(first, 0, 2), (second, 4, 4)]


@pytest.mark.parametrize(
    "tags",
    [
        "PROPN PROPN INTJ SCONJ SYM X _",
        "IN -LRB- PRP$ EX LS MD UH WP$ , : _",
        "N O ^ S Z V L M A R ! D E U",
        "n v nr b e i l m o s u w",
        "0 1 2 3",
        "LABEL_0 LABEL_1",
    ],
)
def test_parts_of_speech_and_numbers_are_not_entities(tags):
    scheme = TagScheme(set(tags.split()))
    assert (scheme.has_entities, scheme.entities(tags.split())) == (False, [])


def test_scores_and_predicted_entities_are_seqevals_even_if_sentences_are_split(train):
    rows = make_rows("token-classification", 30)
    rows = [row | {"tags": [tag[0] for tag in row["tags"]]} for row in rows]
    run = train("token-classification", train_data=rows, epochs=3, max_length=6)
    answers, scored = isotrain.predict(run, rows), isotrain.evaluate(run, rows)
    truth, predicted = ([answer[name] for answer in answers] for name in ("tags", "prediction"))
    assert 0 < scored["entity_f1"] < 1
    for name in ("f1", "precision", "recall"):
        expected = getattr(seqeval.metrics, f"{name}_score")(truth, predicted)
        assert scored[f"entity_{name}"] == pytest.approx(expected)
    for answer in answers:
        assert answer["entities"] == [
            {"type": kind, "text": " ".join(answer["tokens"][first : last + 1])}
            for kind, first, last in get_entities(answer["prediction"])
        ]


def test_parts_of_speech_are_scored_by_accuracy(train, capsys):
    rows = [{"tokens": ["w1", "w2"], "xpos": ["NN", "VB"], "upos": ["NOUN", "VERB"]}]
    options = {"train_data": rows, "eval_data": rows, "max_steps": 1, "best_metric": "entity_f1"}
    run = train("token-classification", **options)
    assert "entity_f1 is the accuracy per word" in capsys.readouterr().err
    assert run.column("eval_entity_f1") == run.column("eval_accuracy")
    assert isotrain.evaluate(run, rows).keys() == {"rows", "loss", "accuracy"}
    answer = isotrain.predict(run, text="w1 w2")
    assert (answer["entities"], set(answer["prediction"]) <= {"NOUN", "VERB"}) == ([], True)


def test_tags_that_spell_one_number_are_one_tag(train):
    rows = [{"tokens": ["w1", "w2"], "tags": tags} for tags in ("[0, 1]", "[1.0, 0.0]", "1 0.0")]
    options = train.options("token-classification", task="token-classification", train_data=rows)
    shown = isotrain.dry_run(**options)
    assert "Labels (2)" in shown
    assert "'0' and '0.0'" in shown
