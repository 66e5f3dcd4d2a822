"""Choose the text, or the pair of texts, that a classifier or a regressor reads."""

from isotrain.data.columns import find_column
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser

_PAIR_NAMES = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
)


def text_columns(guesser: ColumnGuesser, taken: list[str]) -> dict[str, str]:
    """Choose one text column or a pair. A trained model needs as many as it was trained on."""
    trained, named = guesser.remembered, guesser.named
    wants_pair = "text_pair" in named or "text_pair" in trained
    may_be_pair = wants_pair or not (trained or "text" in named)
    if may_be_pair and not named.keys() & {"text", "text_pair"}:
        as_trained = [(trained["text"], trained["text_pair"])] if "text_pair" in trained else []
        for names in (*as_trained, *_PAIR_NAMES):
            first, second = (find_column(guesser.table, name) for name in names)
            if first and second:
                return {"text": first, "text_pair": second}
        texts = guesser.of_kind("text", taken)
        if len(texts) == 2 and (wants_pair or not guesser.by_name("text", TEXT_NAMES)):
            return {"text": texts[0], "text_pair": texts[1]}
    columns = {"text": guesser.require("text", TEXT_NAMES, "text", taken)}
    if wants_pair:
        columns["text_pair"] = guesser.require("text_pair", (), "text", [*taken, columns["text"]])
    return columns
