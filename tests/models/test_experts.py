import json

import pytest
import transformers

import isotrain
from isotrain import InputError
from tests.support import families, plain_loops, reference
from tests.support.promise import assert_matches_a_plain_loop
from tests.support.runs import rewind
from tests.support.tiny import text_tokenizer

SMALL = families.GROUPED | {"num_experts_per_tok": 2, "max_position_embeddings": 64}
SETTINGS = {
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "olmoe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 8},
    "mixtral": {},
}


def saved(folder, family, **changes):
    settings = SMALL | SETTINGS[family] | {"router_aux_loss_coef": 0.5} | changes
    families.build(family, "CausalLM", **settings).save_pretrained(folder / "model")
    text_tokenizer().save_pretrained(folder / "model")
    return folder / "model"


def follows_the_stock_loss(options):
    return assert_matches_a_plain_loop(
        options,
        transformers.AutoModelForCausalLM,
        lambda *given: plain_loops.experts_loss(*given[:3]),
        steps=3,
    )


@pytest.mark.parametrize("family", [name for name in SETTINGS if name != "mixtral"])
def test_the_loss_is_the_stock_models_on_the_whole_step(train, tmp_path, capsys, family):
    model = saved(tmp_path, family, output_router_logits=True)
    run = follows_the_stock_loss(train.options("sft", model=model))
    assert min(run.column("balance_loss")) > 0.5
    assert "includes the experts' balance loss, with a weight of 0.5" in capsys.readouterr().err


def test_a_config_that_leaves_it_off_is_followed_and_announced(train, tmp_path, capsys):
    run = follows_the_stock_loss(train.options("sft", model=saved(tmp_path, "mixtral")))
    assert not run.column("balance_loss")
    assert "set output_router_logits to true" in capsys.readouterr().err


def test_the_export_writes_what_isotrain_predicts_for_a_batch(train, tiny):
    run, prompts = train("sft", model=tiny.model("mixtral"), max_steps=2), ["w1", "w2 w3 w4 w5"]
    model, tokenizer = reference.load("sft", run.model)
    for prompt, row in zip(prompts, isotrain.predict(run, prompts, max_new_tokens=4), strict=True):
        ids = tokenizer(f"User:\n{prompt}\nAssistant:\n", return_tensors="pt").input_ids
        written = model.generate(ids, max_new_tokens=4, output_router_logits=False)[
            0, ids.shape[1] :
        ]
        assert row["prediction"] == tokenizer.decode(written).removesuffix("<end>")


def test_a_run_from_before_the_balance_loss_is_told_of_the_change(train, tiny, capsys):
    options = {"model": tiny.model("mixtral"), "max_steps": 2, "save_steps": 1}
    run = train("sft", **options)
    train("sft", **options, output_dir=rewind(run, 1).folder)
    assert "added from here on" not in capsys.readouterr().err
    older = {name: value for name, value in rewind(run, 1).record.items() if name != "coupled"}
    (run.folder / "run.json").write_text(json.dumps(older))
    train("sft", **options, output_dir=run.folder)
    assert "added from here on" in capsys.readouterr().err


def test_another_formula_is_refused(train, tmp_path, monkeypatch):
    module = transformers.models.mixtral.modeling_mixtral
    usual = module.load_balancing_loss_func
    monkeypatch.setattr(module, "load_balancing_loss_func", lambda *given: usual(*given) / 2)
    with pytest.raises(InputError, match=r"in an unusual way.*set output_router_logits to false"):
        train("sft", model=saved(tmp_path, "mixtral", output_router_logits=True))
