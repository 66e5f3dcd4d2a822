"""Turn a text file into the inputs of recipe.yaml: an untrained character model, and its data.

    python examples/shakespeare/prepare.py input.txt
    isotrain train examples/shakespeare/recipe.yaml

The model and the split follow nanoGPT's Shakespeare example (Karpathy, 2023).
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, PreTrainedTokenizerFast

END = "<end>"
TRAINING_SHARE = 0.9


def character_tokenizer(vocabulary: dict[str, int]) -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=END))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, unk_token=END)


def model_config(vocabulary: dict[str, int]) -> GPT2Config:
    return GPT2Config(
        vocab_size=len(vocabulary),
        n_layer=4,
        n_head=4,
        n_embd=128,
        n_positions=65,  # The recipe's max_length.
        activation_function="gelu",
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        bos_token_id=vocabulary[END],
        eos_token_id=vocabulary[END],
    )


def prepare(text: str, folder: Path) -> None:
    # A tokenizer needs an end token, although this one never occurs in the data.
    vocabulary = {token: number for number, token in enumerate([*sorted(set(text)), END])}
    character_tokenizer(vocabulary).save_pretrained(folder / "untrained")
    model_config(vocabulary).save_pretrained(folder / "untrained")

    ids = np.array([vocabulary[character] for character in text], dtype="<u2")
    cut = int(len(ids) * TRAINING_SHARE)
    ids[:cut].tofile(folder / "train.bin")
    ids[cut:].tofile(folder / "val.bin")
    print(f"Wrote {cut:,} characters to train on and {len(ids) - cut:,} to evaluate on: {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    prepare(parser.parse_args().text.read_text("utf-8"), Path("runs/shakespeare"))


if __name__ == "__main__":
    main()
