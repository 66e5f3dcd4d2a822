"""Choose the text, or the pair of texts, that a classifier or a regressor reads."""

import re
import statistics

from isotrain.data.columns import find_column
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser, count_words

_PAIR_NAMES = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
)
# The second name of each would otherwise be taken as the whole input.
_QUESTION_PAIRS = (("question", "sentence"), ("query", "document"))
# The last word of the name of a short text that belongs with a longer one.
_COMPANIONS = {
    *("title", "headline", "heading", "subject", "summary", "question", "query", "claim"),
    *("answer", "prompt", "response", "aspect", "term", "target", "entity", "keyword", "word"),
}
# The last word of the name of a column that says who wrote a text, where or when.
_METADATA = {
    *("author", "authors", "byline", "by", "user", "username", "name", "screenname", "handle"),
    *("speaker", "reviewer", "sender", "publisher", "publication", "outlet", "company", "brand"),
    *("location", "place", "city", "state", "region", "country", "address", "venue", "geo"),
    *("date", "time", "datetime", "timestamp", "at", "created", "published", "timezone"),
    *("url", "link", "path", "file", "filename", "device", "agent", "tags", "hashtags", "bio"),
}
_PROFILE = re.compile(r"(user|author|profile|account) (description|desc|bio)")
_DATE = re.compile(r".{0,30}(\b\d\d?:\d\d|\b(19|20)\d\d\b).{0,20}")
_SENTENCE_WORDS = 5


def text_columns(guesser: ColumnGuesser, taken: list[str]) -> dict[str, str]:
    """Choose one text column or a pair. A trained model needs as many as it was trained on."""
    trained, named = guesser.remembered, guesser.named
    wants_pair = "text_pair" in named or "text_pair" in trained
    texts = guesser.of_kind("text", taken)
    main = [name for name in texts if not _is_metadata(guesser, name, texts)] or texts
    if (wants_pair or not trained) and not named.keys() & {"text", "text_pair"}:
        as_trained = [(trained["text"], trained["text_pair"])] if "text_pair" in trained else []
        for names in (*as_trained, *_PAIR_NAMES, *_QUESTION_PAIRS):
            first, second = (find_column(guesser.table, name) for name in names)
            if first and second and (names not in _QUESTION_PAIRS or {first, second} <= {*texts}):
                return {"text": first, "text_pair": second}
        unnamed = not guesser.by_name("text", TEXT_NAMES)
        if len(texts) == 2 and (wants_pair or (unnamed and _are_a_pair(guesser, main))):
            return {"text": texts[0], "text_pair": texts[1]}
    others = [] if wants_pair else [name for name in texts if name not in main]
    found = guesser.by_name("text", TEXT_NAMES, taken)
    # A model that was trained on single texts has no use for a second one.
    may_pair = len(main) > 1 and (wants_pair or not trained)
    advice = " To read two texts as a pair, also give --text-pair-column." * may_pair
    columns = {"text": found or guesser.require("text", (), "text", [*taken, *others], advice)}
    if wants_pair:
        columns["text_pair"] = guesser.require("text_pair", (), "text", [*taken, columns["text"]])
    return columns


def _are_a_pair(guesser: ColumnGuesser, names: list[str]) -> bool:
    if len(names) != 2:
        return False
    if any(_words(name).rpartition(" ")[2] in _COMPANIONS for name in names):
        return True
    shorter, longer = sorted(_mean_words(guesser, name) for name in names)
    return shorter >= _SENTENCE_WORDS or longer <= 1.5 * shorter


def _is_metadata(guesser: ColumnGuesser, name: str, texts: list[str]) -> bool:
    """Whether a column is about a text. Neither of `left_name` and `right_name` is."""
    if _PROFILE.fullmatch(_words(name)):
        return True
    values, length = guesser.samples[name], _mean_words(guesser, name)
    dates = sum(bool(_DATE.fullmatch(str(value))) for value in values) > 0.9 * len(values)
    by_name = _words(name).rpartition(" ")[2] in _METADATA
    twin = any(other != name and _stem(other) == _stem(name) for other in texts)
    return (by_name or dates) and not twin and length < 2 * _SENTENCE_WORDS


def _mean_words(guesser: ColumnGuesser, name: str) -> float:
    return statistics.fmean(count_words(str(value)) for value in guesser.samples[name])


def _words(name: str) -> str:
    """Turn "TweetAt" and "tweet_at" into "tweet at"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _stem(name: str) -> str:
    """A name without what tells the two sides of a pair apart."""
    return re.sub(r"\d|\b(a|b|left|right|first|second)\b| ", "", _words(name))
