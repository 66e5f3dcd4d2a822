import random

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from isotrain.integrations.transformers import Seq2SeqTrainer, Trainer
from tests.integrations.cases import flat_weights, launch


class Subclass(Trainer):
    pass


class Mixed(transformers.Seq2SeqTrainer, Trainer):
    pass


def rows(count):
    draw = random.Random(count)

    def ids():
        return torch.tensor([*draw.choices(range(2, 9), k=draw.randint(1, 25)), 1])

    return [{"input_ids": ids(), "labels": ids()} for _ in range(count)]


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = pad_sequence([row["labels"] for row in rows], True, -100)
    shifted = torch.nn.functional.pad(labels[:, :-1].clamp(min=0), (1, 0))
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "decoder_input_ids": shifted}
    return inputs | {"labels": labels}


def build(kind, seen, **changes):
    torch.manual_seed(3)
    size = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**size, decoder_start_token_id=0, initializer_factor=2.0)
    arguments = {"per_device_eval_batch_size": 2, "per_device_train_batch_size": 2}
    arguments |= {"predict_with_generate": True, "save_strategy": "no", "disable_tqdm": True}
    return kind(
        transformers.T5ForConditionalGeneration(config),
        transformers.Seq2SeqTrainingArguments("out", **arguments | changes),
        collate,
        rows(11),
        rows(5),
        compute_metrics=lambda given: seen.append((given.predictions, given.label_ids)) or {},
    )


def generated(kind):
    """What compute_metrics and the caller get, for each way to set the generation."""
    seen = []
    endless = {"suppress_tokens": [0, 1]}
    build(kind, seen).evaluate(**endless)  # Only the first batch gets 20 new tokens.
    trainer = build(kind, seen, generation_max_length=24, generation_num_beams=2)
    trainer.evaluate()
    trainer.evaluate(rows(1), max_new_tokens=3, num_beams=1, **endless)
    seen.append(trainer.predict(rows(7), max_length=9, **endless)[:2])
    config = transformers.GenerationConfig(max_length=5, decoder_start_token_id=0, pad_token_id=0)
    build(kind, seen, generation_config=config).evaluate()
    return seen


@pytest.mark.parametrize(
    ("kind", "workers"),
    [(Seq2SeqTrainer, 1), (Seq2SeqTrainer, 2), (Trainer, 2), (Subclass, 1), (Mixed, 1)],
)
def test_compute_metrics_gets_the_ids_that_the_stock_seq2seq_trainer_generates(kind, workers):
    expected = launch(generated, transformers.Seq2SeqTrainer).value
    assert [len(ids) for ids, _ in expected] == [5, 5, 1, 7, 7, 5]
    for given, stock in zip(launch(generated, kind, workers=workers).value, expected, strict=True):
        for array, stock_array in zip(given, stock, strict=True):
            np.testing.assert_array_equal(array, stock_array, strict=True)


def test_the_weights_and_sampled_answers_do_not_depend_on_the_workers():
    def work(accumulation):
        options = {"optim": "sgd", "learning_rate": 0.05, "label_smoothing_factor": 0.1}
        trainer = build(Seq2SeqTrainer, [], gradient_accumulation_steps=accumulation, **options)
        trainer.train()
        return flat_weights(trainer.model), trainer.predict(rows(5), do_sample=True, max_length=8)

    (weights, alone), (other, together) = launch(work, 2).value, launch(work, 1, workers=2).value
    torch.testing.assert_close(other, weights, rtol=0, atol=1e-5)
    np.testing.assert_array_equal(together.predictions, alone.predictions)
    assert together.metrics["test_loss"] == pytest.approx(alone.metrics["test_loss"], abs=1e-4)
