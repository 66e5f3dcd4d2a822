"""Choose the text, or the pair of texts, that a classifier or a regressor reads."""

import re
import statistics

from isotrain.data.columns import find_column
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser, count_words
from isotrain.workloads.text.tasks.token_columns import IDS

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
    *("product", "item", "reply"),
}
# The last word of the name of a column that says who wrote a text, where or when.
_METADATA = {
    *("author", "authors", "byline", "by", "user", "username", "screen", "screenname", "handle"),
    *("speaker", "reviewer", "sender", "publisher", "publication", "outlet"),
    *("location", "place", "city", "state", "region", "country", "address", "venue", "geo"),
    *("date", "time", "datetime", "timestamp", "at", "created", "published", "timezone"),
    *("url", "link", "path", "file", "filename", "device", "agent"),
}
_PROFILE = re.compile(
    r"(user|author|profile|account) (description|desc|bio|name)|(first|last|full|display) name|bio"
)
_DATE = re.compile(r".{0,30}(\b\d\d?:\d\d|\b(19|20)\d\d\b).{0,20}")
_SENTENCE_WORDS = 5


def text_columns(guesser: ColumnGuesser, taken: list[str]) -> dict[str, str]:
    """Choose one text column or a pair. A trained model needs as many as it was trained on."""
    # Tokens don't say whether they were one text or two.
    trained, named = {} if IDS in guesser.remembered else guesser.remembered, guesser.named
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
    """Two texts are a pair, unless the shorter may be a place or a person."""
    if len(names) != 2:
        return False
    if _stem(names[0]) == _stem(names[1]) or any(_last_word(n) in _COMPANIONS for n in names):
        return True
    (shorter, first), (longer, second) = sorted((_mean_words(guesser, n), n) for n in names)
    only_names = _is_capitalised(guesser, first) and not _is_capitalised(guesser, second)
    return not (only_names and longer > 2 * shorter)


def _is_capitalised(guesser: ColumnGuesser, name: str) -> bool:
    """Whether most values are like "Leeds" or "New York, NY"."""
    starts = (str(value)[:10_000] for value in guesser.samples[name])
    initials = ["".join(word[0] for word in start.split()) for start in starts]
    return sum(map(str.isupper, initials)) > len(initials) / 2


def _is_metadata(guesser: ColumnGuesser, name: str, texts: list[str]) -> bool:
    """Whether a column is about a text. Neither of `left_name` and `right_name` is."""
    if _PROFILE.fullmatch(_words(name)):
        return True
    values, length = guesser.samples[name], _mean_words(guesser, name)
    dates = sum(bool(_DATE.fullmatch(str(value))) for value in values) > 0.9 * len(values)
    # Sentences under "user" or "agent" are what that person says.
    short = length < _SENTENCE_WORDS or _is_capitalised(guesser, name)
    by_name = _last_word(name) in _METADATA and short
    twin = any(other != name and _stem(other) == _stem(name) for other in texts)
    return (by_name or dates) and not twin and length < 2 * _SENTENCE_WORDS


def _mean_words(guesser: ColumnGuesser, name: str) -> float:
    return statistics.fmean(count_words(str(value)) for value in guesser.samples[name])


def _words(name: str) -> str:
    """Turn "TweetAt" and "tweet_at" into "tweet at"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _last_word(name: str) -> str:
    """What a column holds: "author" for both "post_author" and "author_name"."""
    return _words(name).removesuffix(" name").rpartition(" ")[2]


def _stem(name: str) -> str:
    """A name without what tells the two sides of a pair apart."""
    return re.sub(r"\d|\b(a|b|left|right|first|second)\b| ", "", _words(name))
