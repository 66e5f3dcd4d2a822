"""Trainer multiplies a BERT classifier's mean loss by the worker count."""

from parts import CORRECTED, sentences
from stock_trainer import SIZES, trainer_for
from transformers import BertConfig, BertForSequenceClassification

rows = [{"input_ids": tokens, "label": len(tokens) % 2} for tokens in sentences(263)]
trainer = trainer_for(BertForSequenceClassification(BertConfig(**SIZES)), rows)
if CORRECTED:
    trainer.model_accepts_loss_kwargs = False
trainer.train()
