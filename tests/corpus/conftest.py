import pytest

from isotrain.corpus.finding import open_corpus
from tests.support.corpora import use_small_pages
from tests.support.tiny import text_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return text_tokenizer()


@pytest.fixture
def opened(tokenizer, monkeypatch, tmp_path):
    """Opens a corpus with pages of 64 tokens, and a cache of this test's own."""
    use_small_pages(monkeypatch, 64)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))

    def open_it(source, split=None, tokenizer=tokenizer, emit=lambda event: None):
        return open_corpus(source, tokenizer, split, emit)

    return open_it
