"""The flags that the examples share, and the tiny models and generated text for --smoke-test.

The workers never import this module, so a cluster's other nodes don't need a copy.
"""

import argparse
import os
import random
from contextlib import nullcontext
from pathlib import Path

import isotrain

WORDS = [f"w{number}" for number in range(60)]


def flags(description, *, workers, launcher="local"):
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun has started the workers already.
        workers, launcher = int(os.environ["WORLD_SIZE"]), "local"
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--smoke-test", action="store_true", help="use a tiny model and no downloads"
    )
    parser.add_argument("--workers", type=int, default=workers, help="default: %(default)s")
    parser.add_argument(
        "--launcher", choices=["local", "ray"], default=launcher, help="default: %(default)s"
    )
    return parser


def ray_if(wanted, workers):
    """Create Ray Datasets inside this block, or Ray Data starts a Ray that listens publicly."""
    return isotrain.connect_ray(workers=workers) if wanted else nullcontext()


def wikitext(split, file=None):
    """Return the non-blank lines of `file` or, without one, of WikiText-2 from the hub."""
    if file:
        lines = Path(file).read_text(encoding="utf-8").splitlines(keepends=True)
    else:
        from datasets import load_dataset

        lines = load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split=split)["text"]
    return [line for line in lines if line.strip()]


def generated_lines(count, seed=0):
    """Return lines such as "w3 w4 w5", of mixed lengths, which a tiny model can learn."""
    draw = random.Random(seed)
    starts = [draw.randrange(30) for _ in range(count)]
    return [" ".join(WORDS[start : start + draw.choice([2, 3, 8, 30])]) for start in starts]


def tiny_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<end>", "<pad>", "<unk>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>", unk_token="<unk>"
    )


def tiny_config(family, **extra):
    from transformers import AutoConfig

    size = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS) + 3, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    return AutoConfig.for_model(family, **size, **tokens, **extra)
