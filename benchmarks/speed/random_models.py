"""Build a model with random weights and its tokenizer, so that nothing has to be downloaded."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from benchmarks.speed.works import Work

_OTHER_TOKENS = ["<pad>", "<start>", "<end>", "<unk>", "User", "Assistant", ":", "\n"]


def config_of(work: Work) -> Any:
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(**work.model.config, **tokens)


def words_of(work: Work) -> list[str]:
    """Each is one token, and needs no space beside it."""
    return [f"w{number}" for number in range(config_of(work).vocab_size - len(_OTHER_TOKENS))]


def save_random_model(work: Work, folder: Path, device: str) -> None:
    encoder = work.task == "classification"
    auto_class = transformers.AutoModel if encoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):  # A CPU takes many seconds to draw a billion weights.
        auto_class.from_config(config_of(work), dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()

    vocabulary = {token: number for number, token in enumerate(_OTHER_TOKENS + words_of(work))}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"w\d+|\w+|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    if encoder:
        ends = [("<start>", 1), ("<end>", 2)]
        backend.post_processor = processors.TemplateProcessing("<start> $A <end>", None, ends)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<start>",
        eos_token="<end>",
        unk_token="<unk>",
    ).save_pretrained(folder)
