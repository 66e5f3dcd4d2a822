"""Tiny training problems, and the plain PyTorch loop that says what each must give.

Nothing here imports isotrain.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY = 37


@dataclass(frozen=True)
class Case:
    model: str
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    weight_decay: float = 0.0
    max_grad_norm: float = 0.0
    bf16: bool = False
    frozen_dtype: torch.dtype = torch.float32
    checkpointing: bool = False
    known_family: bool = False
    exact: bool = False
    micro_batches: tuple[int, ...] = (5, 3, 4, 1)
    """How many each step has. One is fewer than the workers."""
    heads: tuple[int, ...] = (0,)
    """The head that the "forked" model uses, for each micro-batch in turn."""

    @property
    def bucket_elements(self):
        """Fewer than the largest parameter has, and more than several small ones."""
        return {"odd": 64, "reentrant": 8}.get(self.model, 512)

    def build(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = MODELS[self.model]()
            for name, parameter in model.named_parameters() if self.known_family else ():
                if "norm" in name.lower():  # They start at values that bf16 holds exactly.
                    parameter.data += torch.rand(parameter.shape)
        if self.checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        return model.train()

    def batches(self, step):
        return [self.batch(step, index) for index in range(self.micro_batches[step])]

    def batch(self, step, index):
        generator = torch.Generator().manual_seed(seed(step, index))
        shape = (1 + index % 3, (3, 19, 4, 11, 7)[(step + index) % 5])
        head = self.heads[(sum(self.micro_batches[:step]) + index) % len(self.heads)]
        return {"tokens": torch.randint(VOCABULARY, shape, generator=generator), "head": head}

    def rate(self, step):
        return self.learning_rate * (1 - step / 40)


def seed(step, index):
    return 100 * step + index


def count(batch):
    return batch["tokens"][:, 1:].numel()


def summed_loss(model, batch):
    """Next-token loss. A classifier is asked for the class of every next token at once."""
    tokens = batch["tokens"]
    if isinstance(model, (Odd, Forked)):
        logits = model(tokens, batch["head"])
    else:
        logits = model(input_ids=tokens).logits
    if logits.ndim == 2:
        logits = logits[:, None].expand(-1, tokens.shape[1], -1)
    targets = tokens[:, 1:].flatten() % logits.shape[-1]
    logits = logits[:, :-1].flatten(0, 1).float()
    return functional.cross_entropy(logits, targets, reduction="sum"), None


class Odd(nn.Module):
    """Parameters smaller than the worker count, a frozen scalar, a layer that is used twice, one
    that is never used, and layers whose output is changed in place."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 7)
        self.layers = nn.ModuleList([nn.Linear(7, 5), nn.Linear(5, 5), nn.Linear(5, 2)])
        self.unused = nn.Linear(3, 3)
        self.gain = nn.Parameter(torch.ones(1))
        self.scale = nn.Parameter(torch.tensor(1.5), requires_grad=False)
        self.head = nn.Linear(2, 11)

    def forward(self, tokens, head):
        hidden = self.embedding(tokens)
        for index in (0, 1, 1, 2):
            hidden = functional.dropout(self.layers[index](hidden).tanh_(), 0.2, self.training)
        return self.head(hidden * self.gain * self.scale)


class Reentrant(Odd):
    """Its middle layer gets one gradient from the backward pass, and two from nested ones."""

    def forward(self, tokens, head):
        hidden = self.layers[0](self.embedding(tokens))
        for _ in range(2):
            hidden = checkpoint(self.layers[1], hidden, use_reentrant=True)
        return self.head(self.layers[2](self.layers[1](hidden)))


class Mixer(nn.Linear):
    def forward(self, hidden, skip):
        skip = skip[0] if isinstance(skip, list) else skip
        return super().forward(hidden * skip).tanh() + skip.sin() + 0.3 * skip


class Skips(Odd):
    """Every block uses one tensor three times, and its shards begin at odd places."""

    def __init__(self, wrap=lambda skip: skip):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 43), nn.Linear(43, 11)
        self.layers, self.wrap = nn.ModuleList(Mixer(43, 43) for _ in range(3)), wrap

    def forward(self, tokens, head):
        hidden = skip = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, skip=self.wrap(skip))
        return self.head(hidden)


class Forked(nn.Module):
    """Two heads of one size, so that mixing up their gradients would raise no error."""

    def __init__(self, *, as_blocks):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 6)
        heads = [nn.Linear(6, 5), nn.Linear(6, 5)]
        self.heads = nn.ModuleList(heads) if as_blocks else nn.Sequential(*heads)

    def forward(self, tokens, head):
        return self.heads[head](self.embedding(tokens))


class Reordered(Forked):
    """Always uses both heads, so only the order of its gradients depends on the data."""

    def forward(self, tokens, head):
        hidden = self.embedding(tokens)
        outputs = {index: self.heads[index](hidden) for index in (head, 1 - head)}
        return outputs[0] + 2 * outputs[1]


def gpt2():
    """Tied weights, dropout everywhere, a frozen layer, and stored in bf16."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY, n_positions=20, n_embd=16, n_layer=3, n_head=2, use_cache=False
    )
    config.bos_token_id = config.eos_token_id = 0
    model = GPT2LMHeadModel(config).bfloat16()
    model.transformer.h[1].requires_grad_(False)
    return model


def lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForSequenceClassification

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=23,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
        num_labels=3,
        pad_token_id=0,
        use_cache=False,
    )
    adapter = LoraConfig(
        r=2,
        lora_dropout=0.1,
        target_modules=["q_proj", "v_proj", "down_proj"],
        modules_to_save=["score"],
        init_lora_weights=False,
    )
    return get_peft_model(LlamaForSequenceClassification(config).bfloat16(), adapter)


def bart():
    """One table serves the encoder, the decoder and the output layer."""
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}coder_{name}": n for side in ("en", "de") for name, n in sizes.items()}
    config = BartConfig(vocab_size=VOCABULARY, d_model=16, max_position_embeddings=20, **sizes)
    return BartForConditionalGeneration(config)


def language_model(model_type):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
    config = AutoConfig.for_model(
        model_type, vocab_size=VOCABULARY, pad_token_id=0, **sizes, **ARCHITECTURES[model_type]
    )
    is_masked = "bert" in model_type
    return (AutoModelForMaskedLM if is_masked else AutoModelForCausalLM).from_config(config)


ARCHITECTURES = {
    "albert": {"embedding_size": 8},  # One layer, run many times.
    "bert": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "distilbert": {"hidden_dim": 24},
    "gemma3_text": {"head_dim": 8},
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 8},  # The data picks the experts.
    "modernbert": {},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 8},
}
MODELS = {
    **{name: partial(language_model, name) for name in ARCHITECTURES},
    "odd": Odd,
    "reentrant": Reentrant,
    "skips": Skips,
    "skips-in-a-list": lambda: Skips(lambda skip: [skip]),
    "bart": bart,
    "gpt2": gpt2,
    "lora": lora,
    "forked": lambda: Forked(as_blocks=False),
    "reordered": lambda: Reordered(as_blocks=False),
    "forked-blocks": lambda: Forked(as_blocks=True),
}


@dataclass
class Outcome:
    losses: list[float]
    norms: list[float]
    evaluations: list[float]
    """The loss on one batch, before each step."""
    tensors: dict[tuple[str, str], torch.Tensor]
    """Flat, by parameter name and then "weight" or the optimiser's key."""
    optimizer_steps: dict[str, int]


def reference(case):
    model = case.build()
    for parameter in model.parameters():
        dtype = torch.float32 if parameter.requires_grad else case.frozen_dtype
        parameter.data = parameter.data.to(dtype)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p], "weight_decay": case.weight_decay if p.ndim > 1 else 0.0}
        for p in trained.values()
    ]
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[case.optimizer](groups)

    def loss_of(batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=case.bf16):
            return summed_loss(model, batch)[0]

    outcome = Outcome([], [], [], {}, {})
    for step in range(len(case.micro_batches)):
        model.eval()
        with torch.no_grad():
            outcome.evaluations.append(loss_of(case.batch(0, 0)).item())
        model.train()
        batches = case.batches(step)
        outcome.losses.append(0.0)
        for index, batch in enumerate(batches):
            torch.manual_seed(seed(step, index))
            loss = loss_of(batch) / sum(map(count, batches))
            loss.backward()
            outcome.losses[-1] += loss.item()
        norm = nn.utils.clip_grad_norm_(trained.values(), case.max_grad_norm or torch.inf)
        outcome.norms.append(norm.item())
        for group in optimizer.param_groups:
            group["lr"] = case.rate(step)
        optimizer.step()
        optimizer.zero_grad()

    for name, parameter in trained.items():
        for part, tensor in {"weight": parameter, **optimizer.state[parameter]}.items():
            if part == "step":
                outcome.optimizer_steps[name] = int(tensor)
            else:
                outcome.tensors[name, part] = tensor.detach().flatten()
    return outcome
