import shutil

import peft
import pytest
import torch

import isotrain
from isotrain.config.registry import STRATEGIES
from tests.support import reference
from tests.support.runs import assert_same_run, rewind


@pytest.mark.parametrize(
    ("task", "strategy"),
    [
        pytest.param(task, strategy, marks=[] if (m + n) % 2 else [pytest.mark.full])
        for m, task in enumerate(["classification", "sft"])
        for n, strategy in enumerate(STRATEGIES)
    ],
)
def test_lora_trains_the_same_under_every_strategy(train, task, strategy):
    options = {"lora_rank": 2, "lora_dropout": 0.2, "max_steps": 6, "dropout": 0.3}
    assert_same_run(train(task, workers=2, strategy=strategy, **options), train(task, **options))


@pytest.mark.parametrize("task", ["classification", "token-classification", "causal-lm", "sft"])
def test_the_adapter_and_the_merged_model_are_both_the_trained_model(train, tiny, task):
    data = tiny.data(task, 5)
    options = train.options(task, lora_rank=2, lora_alpha=8, max_steps=6, eval_data=data)
    run = train(task, **options)
    merged, tokenizer = reference.load(task, run.model)
    base = reference.AUTO_CLASSES[task].from_pretrained(options["model"], config=merged.config)
    adapted = peft.PeftModel.from_pretrained(base, run.folder / "adapter")
    rows = reference.examples(task, reference.read_rows(data), tokenizer, merged.config, block=11)
    for model in (merged, adapted):
        loss = model(**reference.collate(rows)).loss.item()
        assert loss == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)
    with adapted.disable_adapter():
        assert abs(adapted(**reference.collate(rows)).loss.item() - loss) > 1e-3


def test_checkpoints_hold_only_what_is_trained(train, tiny, tmp_path):
    base = shutil.copytree(tiny.model("bert", dtype=torch.bfloat16), tmp_path / "base")
    options = {"model": base, "lora_rank": 2, "lora_targets": "query, value", "precision": "bf16"}
    options = train.options("classification", max_steps=4, save_steps=2, **options)
    run = train("classification", **options)
    saved, expected = run.state(4)[0], run.model_bytes
    assert len(saved) == 2 * 2 * 2 + 2
    assert all("lora_" in name or "classifier" in name for name, _ in saved)
    assert {values.dtype for values in saved.values()} == {torch.float32}
    rewind(run, 2)
    assert train("classification", **options).model_bytes == expected

    isotrain.export(run, tmp_path / "exported")
    assert (tmp_path / "exported" / "model.safetensors").read_bytes() == expected
    assert (tmp_path / "exported" / "adapter" / "adapter_model.safetensors").is_file()
    shutil.copy(tiny.model("bert") / "model.safetensors", base)
    with pytest.raises(isotrain.InputError, match=r"its base model .* has changed"):
        isotrain.export(run, tmp_path / "again")
