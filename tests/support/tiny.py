"""Tiny models built from configs, and rows for them of very different lengths."""

import json
import random

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = [f"w{number}" for number in range(40)]
LABELS = ["low", "mid", "top"]
POSITIONS = 64


def word_tokenizer():
    """As BERT's: start and end tokens, and segments."""
    return transformers.BertTokenizer(
        vocab={
            token: number
            for number, token in enumerate(
                ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS, "."]
            )
        }
    )


def text_tokenizer(start_token=False):
    """As GPT-2's: no padding token, and no text lost. Two newlines make one token."""
    pieces = ["<end>", "<start>", "<unk>", "<turn>", "\n\n", "\n", " ", *WORDS]
    pieces += [f" {word}" for word in WORDS] + ["User", "Assistant", "System", ":"]
    pieces += ["user", "assistant", "system", "=", "+", "."]
    backend = Tokenizer(models.WordLevel({p: n for n, p in enumerate(pieces)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?w\d+|\w+|\n\n|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    if start_token:
        backend.post_processor = processors.TemplateProcessing(
            "<start> $A", special_tokens=[("<start>", 1)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        bos_token="<start>",
        unk_token="<unk>",
        extra_special_tokens=["<turn>"],
    )


def byte_tokenizer(merges=(("Ċ", "Ċ"),)):
    """A token for each byte, so any text survives. By default, two newlines make one token."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        extra_special_tokens=["<turn>", "<call>", "<|im_start|>", "<|im_end|>"],
    )


def build(family, dropout, **changes):
    size = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    size |= {"max_position_embeddings": POSITIONS, "initializer_range": 0.2} | changes
    if family == "bert":
        tokenizer = word_tokenizer()
        config = transformers.BertConfig(
            vocab_size=len(tokenizer),
            intermediate_size=24,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
            **size,
        )
        return transformers.BertModel(config), tokenizer
    if family == "bert-mlm":
        model, tokenizer = build("bert", dropout, **changes)
        return transformers.BertForMaskedLM(model.config), tokenizer
    if family == "t5":
        tokenizer = word_tokenizer()
        size = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        tokens = {"vocab_size": len(tokenizer), "eos_token_id": 3, "decoder_start_token_id": 0}
        config = transformers.T5Config(dropout_rate=dropout, **size, **tokens, **changes)
        return transformers.T5ForConditionalGeneration(config), tokenizer
    tokenizer = text_tokenizer(start_token=family != "gpt2")
    size |= {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 0}
    if family == "gpt2":
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, **rates)), tokenizer
    size |= {"intermediate_size": 24, "num_key_value_heads": 1, "attention_dropout": dropout}
    if family == "gemma":
        size |= {"hidden_size": 24, "head_dim": 8, "pad_token_id": 2}
    if family == "mixtral":
        size = {"output_router_logits": True, "router_aux_loss_coef": 0.5} | size
        size |= {"num_local_experts": 4}
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=True, **size)
    return transformers.AutoModelForCausalLM.from_config(config), tokenizer


def sentence(generator, length):
    return " ".join(generator.choices(WORDS, k=length))


def make_rows(task, count, seed=0):
    """Rows whose first word gives the answer away, so that a tiny model can learn it."""
    generator = random.Random(seed)
    rows = []
    for number in range(count):
        kind = number % 3
        text = f"w{kind} " + sentence(generator, generator.choice([1, 2, 3, 5, 9, 24]))
        words = text.split()
        tags = ["B-x" if w < "w2" else "I-x" if w < "w25" else "O" for w in words]
        answer = sentence(generator, generator.choice([1, 2, 12]))
        rows.append(
            {
                "classification": {"text": text, "label": LABELS[kind]},
                "regression": {"text": text, "text_pair": answer, "label": kind + 0.25},
                "token-classification": {"tokens": words, "tags": tags},
                "causal-lm": {"text": text},
                "sft": {"prompt": text, "completion": answer},
                "seq2seq": {"source": text, "target": answer},
                "masked-lm": {"text": text},
                "embedding": {"query": answer, "positive": text if number % 5 else "w1 w2"},
            }[task]
        )
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Tiny:
    def __init__(self, folder):
        self.folder = folder

    def model(self, family, dropout=0.0, dtype=torch.float32):
        path = self.folder / f"{family}-{dropout}-{dtype}"
        if not path.exists():
            torch.manual_seed(0)
            model, tokenizer = build(family, dropout)
            model.to(dtype).save_pretrained(path)
            tokenizer.save_pretrained(path)
        return path

    def data(self, task, count=37, seed=0):
        path = self.folder / f"{task}-{count}-{seed}.jsonl"
        return path if path.exists() else write_rows(path, make_rows(task, count, seed))

    def recipe(self, task, dropout=0.0):
        """SGD without clipping, since Adam and clipping both hide a gradient's scale."""
        families = {"causal-lm": "gpt2", "sft": "llama", "seq2seq": "t5", "masked-lm": "bert-mlm"}
        family = families.get(task, "bert")
        return {
            "model": self.model(family, dropout),
            "train_data": self.data(task),
            "global_batch_size": 7,
            "micro_batch_tokens": 64,
            "optimizer": "sgd",
            "learning_rate": 0.01 if task in ("regression", "embedding") else 0.05,
            "max_grad_norm": 0,
            "warmup_steps": 0,
            "threads_per_worker": 1,
            "device": "cpu",
        } | {"causal-lm": {"max_length": 11}, "seq2seq": {"max_length": 30}}.get(task, {})
