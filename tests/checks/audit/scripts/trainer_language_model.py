"""Trainer averages each worker's mean over its own tokens."""

from parts import CORRECTED, sentences
from stock_trainer import SIZES, trainer_for
from transformers import LlamaConfig, LlamaForCausalLM

model = LlamaForCausalLM(LlamaConfig(**SIZES, attention_dropout=0.1))
rows = [{"input_ids": tokens} for tokens in sentences(263)]
trainer_for(model, rows, average_tokens_across_devices=CORRECTED).train()
