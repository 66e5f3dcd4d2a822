"""What the benchmarks train: a model, a batch size and a kind of text."""

from dataclasses import dataclass
from typing import Any

from benchmarks.speed.corpora import BANKING, GSM8K, PREFERENCES, WIKITEXT, XQUAD, Corpus


@dataclass(frozen=True)
class Model:
    title: str
    name: str
    """Its name on the Hub."""
    config: dict[str, Any]
    """Its shape, from which to build it with random weights. The rest are the type's defaults."""


def _shape(kind: str, layers: int, width: int, heads: int, **more: Any) -> dict[str, Any]:
    size = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return {"model_type": kind} | size | more


def _smollm(size: str, *shape: int, **more: int) -> Model:
    config = _shape("llama", *shape, vocab_size=49152, tie_word_embeddings=True, **more)
    return Model(f"SmolLM2-{size}", f"HuggingFaceTB/SmolLM2-{size}", config)


MINILM = Model(
    "MiniLM-L6",
    "sentence-transformers/all-MiniLM-L6-v2",
    _shape("bert", 6, 384, 12, intermediate_size=1536),
)
BERT = Model("BERT-base", "google-bert/bert-base-uncased", _shape("bert", 12, 768, 12))
DISTILGPT2 = Model("distilgpt2", "distilbert/distilgpt2", _shape("gpt2", 6, 768, 12))
GPT2 = Model("GPT-2", "openai-community/gpt2", _shape("gpt2", 12, 768, 12))
SMOLLM_135M = _smollm("135M", 30, 576, 9, intermediate_size=1536, num_key_value_heads=3)
SMOLLM_360M = _smollm("360M", 32, 960, 15, intermediate_size=2560, num_key_value_heads=5)
SMOLLM_1_7B = _smollm("1.7B", 24, 2048, 32, intermediate_size=8192)


@dataclass(frozen=True)
class Work:
    model: Model
    task: str
    corpus: Corpus
    batch: int
    max_length: int
    steps: int
    """How many steps are timed."""
    sweep_steps: int
    """The same, for the sweep that tunes the peer. If it is all, the settings take turns."""
    passes: tuple[int, ...]
    """The numbers of forward passes per step that the sweep tries for the peer."""
    rounds: int
    warm_up: int = 1
    """How many steps run before the timed ones."""

    @property
    def title(self) -> str:
        blocks = f" in blocks of {self.max_length:,}" if self.task == "causal-lm" else ""
        return f"{self.model.title} on {self.corpus.title}{blocks}, batch {self.batch}"


ON_A_CPU = {
    "banking": Work(MINILM, "classification", BANKING, 32, 512, 30, 30, (1, 2, 4), rounds=3),
    "mixed": Work(MINILM, "classification", WIKITEXT, 32, 256, 5, 5, (2, 4, 8), rounds=2),
    "sft": Work(SMOLLM_135M, "sft", GSM8K, 16, 1024, 5, 1, (4, 8, 16), rounds=1),
    "blocks": Work(DISTILGPT2, "causal-lm", WIKITEXT, 16, 128, 5, 1, (1, 2, 4, 8), rounds=1),
    "dpo": Work(SMOLLM_135M, "dpo", PREFERENCES, 2, 512, 3, 0, (2, 1), rounds=1),
    "embedding": Work(MINILM, "embedding", XQUAD, 128, 256, 2, 0, (4, 16, 32), rounds=1),
}


def on_a_gpu(memory_bytes: int) -> dict[str, Work]:
    """The works for a GPU. Training all of SmolLM2-1.7B takes 27 GB, so a small GPU gets less."""
    large = memory_bytes > 60 * 2**30
    passes = (1, 2) if large else (2, 4)
    return {
        "banking": Work(MINILM, "classification", BANKING, 32, 512, 60, 30, (1,), 2, warm_up=10),
        "mixed": Work(BERT, "classification", WIKITEXT, 128, 512, 20, 8, passes, 2, warm_up=4),
        "sft": Work(
            SMOLLM_1_7B if large else SMOLLM_360M, "sft", GSM8K, 16, 1024, 12, 5, (1, 2), 2, 2
        ),
        "blocks": Work(GPT2, "causal-lm", WIKITEXT, 32 if large else 8, 1024, 15, 5, (1, 2), 2, 2),
        "dpo": Work(SMOLLM_360M, "dpo", PREFERENCES, 16, 1024, 12, 0, (4, 2, 8), rounds=2),
        "embedding": Work(BERT, "embedding", XQUAD, 1024, 256, 5, 0, (4, 8, 32), rounds=2),
    }


def tiny() -> dict[str, Work]:
    """A GPU's works at sizes that show only that the benchmark runs."""

    def shrink(work: Work) -> Work:
        kind = work.model.config["model_type"]
        config = _shape(kind, 1, 16, 2, intermediate_size=32, vocab_size=100)
        model, length = Model(f"tiny-{kind}", "", config), 16 if kind == "gpt2" else 512
        return Work(model, work.task, work.corpus, 4, length, 5, 1, work.passes[:1], rounds=1)

    return {name: shrink(work) for name, work in on_a_gpu(0).items()}
