"""A long text is tokenised in windows. The reference is one call of the tokenizer on all of it."""

import random
from functools import cache

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from isotrain.errors import InputError
from isotrain.workloads.text import tokenizing
from isotrain.workloads.text.tasks.truncation import encode_start, sides_of, truncated

WINDOW = 8192
SPECIAL = ["<unk>", "<s>", "</s>"]


def drawn(pieces, count, seed=0):
    return "".join(random.Random(seed).choices(pieces, k=count))


PROSE = ["the ", "cat", "s ", "sat", ". ", "\n\n", "  ", "1999", "é", "e\u0301", "😀", "</s>", "on"]
TEXTS = {
    "prose": drawn(PROSE, 12_000),
    "no spaces": drawn("猫犬山川日本語の、", 30_000),
    "one word": drawn("acst", 30_000) + " the cat",
    "digits": "x" + drawn("019", 30_000),
    "one letter": "the " + "a" * 30_001 + " cat",
    "blank": "the" + " " * 30_001 + "cat",
}


@cache
def tokenizer_of(kind):
    settings = {"vocab_size": 330, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "wordpiece":
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**settings)
    elif kind == "unigram":
        backend = Tokenizer(models.Unigram())
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(**settings, unk_token="<unk>")
    elif kind == "bytes":  # As Llama 3's, which takes digits in threes.
        backend = Tokenizer(models.BPE())
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        trainer = trainers.BpeTrainer(**settings, max_token_length=8)
    else:  # As Llama 2's, which puts a space first and has no words.
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        trainer = trainers.BpeTrainer(**settings, max_token_length=8)
    backend.train_from_iterator([text[:600] for text in TEXTS.values()], trainer)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(tokenizing, "WINDOW_CHARACTERS", WINDOW)


@pytest.mark.parametrize("kind", ["wordpiece", "unigram", "bytes", "sentencepiece"])
def test_windows_give_the_tokens_of_one_call(kind, monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_UNCUT_CHARACTERS", 2 * WINDOW)
    tokenizer, texts = tokenizer_of(kind), ["", "the cat", *TEXTS.values(), "sat"]
    if kind == "unigram":  # In a run that repeats, the run's length decides where tokens start.
        texts.remove(TEXTS["one letter"])
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    for most in (None, 9):
        found = tokenizing.token_ids(tokenizer, texts, texts, most)
        assert [ids.tolist() for ids in found] == [ids[:most] for ids in expected]


@pytest.mark.parametrize("limit", [300, 301])
@pytest.mark.parametrize(
    "counts", [(4000,), (4000, 0), (2, 4000), (4000, 149), (4000, 4001), (4001, 4000), (4000, 4000)]
)
def test_a_long_pair_is_truncated_as_its_tokenizer_does(counts, limit):
    tokenizer = tokenizer_of("wordpiece")
    texts = [drawn(["犬   ", "猫 ", ".  "], count, seed) for seed, count in enumerate(counts)]
    batch = [[text] for text in texts]
    expected = tokenizer(*batch, truncation=True, max_length=limit, return_token_type_ids=True)
    example, length = encode_start(tokenizer, texts, "line 1", limit, counted=100)
    assert example == {name: expected[name][0] for name in ("input_ids", "token_type_ids")}
    assert length > 100
    whole = tokenizer(*batch, return_token_type_ids=True)
    assert encode_start(tokenizer, texts, "", limit, 10**6) == (example, len(whole[0].ids))
    assert (
        truncated({name: whole[name][0] for name in example}, sides_of(whole[0]), limit) == example
    )


@pytest.mark.parametrize("counts", [(30,), (30, 4), (4, 30), (30, 30), (0, 30)])
def test_special_tokens_are_kept_when_another_step_follows_the_template(counts):
    backend = Tokenizer.from_str(tokenizer_of("wordpiece").backend_tokenizer.to_str())
    backend.post_processor = processors.Sequence([backend.post_processor, processors.ByteLevel()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    texts = [drawn(["犬 ", "猫 ", "</s> "], count, seed) for seed, count in enumerate(counts)]
    batch = [[text] for text in texts]
    expected, whole = tokenizer(*batch, truncation=True, max_length=12)[0], tokenizer(*batch)[0]
    assert truncated({"ids": whole.ids}, sides_of(whole), 12) == {"ids": expected.ids}
    assert encode_start(tokenizer, texts, "", 12, 100)[0]["input_ids"] == expected.ids


def test_a_text_that_cannot_be_cut_is_whole_up_to_a_limit(monkeypatch):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "a": 1, "b": 2}, "<unk>"))
    # The first letter changes all the others, however far away they are.
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"b[ab]*|a"), "isolated")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    text = "b" + "a" * 30_000
    assert next(tokenizing.token_ids(tokenizer, [text], ["line 7"])).tolist() == [0]
    monkeypatch.setattr(tokenizing, "MAX_UNCUT_CHARACTERS", 30_000)
    with pytest.raises(InputError, match=r"line 7: .* limit of 30,000 characters"):
        next(tokenizing.token_ids(tokenizer, [text], ["line 7"]))


@pytest.mark.parametrize("split_special_tokens", [False, True])
def test_settings_that_an_earlier_call_left_do_not_change_the_tokens(split_special_tokens):
    backend = Tokenizer.from_str(tokenizer_of("bytes").backend_tokenizer.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<unk>", split_special_tokens=split_special_tokens
    )
    texts = ["the cat</s> sat on the cat", "on"]
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    other = {"max_length": 5, "split_special_tokens": not split_special_tokens}
    tokenizer(texts, padding=True, truncation=True, **other)
    assert [ids.tolist() for ids in tokenizing.token_ids(tokenizer, texts, texts)] == expected


def test_a_tokenizer_with_its_own_way_to_encode_is_not_bypassed():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus([each.upper() for each in text], **options)

    plain = tokenizer_of("bytes")
    tokenizer = Shouting(tokenizer_object=plain.backend_tokenizer)
    found = next(tokenizing.token_ids(tokenizer, ["the cat"], [""])).tolist()
    assert found == plain("THE CAT", add_special_tokens=False)["input_ids"]
