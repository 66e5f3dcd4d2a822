import pytest
import transformers

from isotrain import InputError
from tests.support import families, plain_loops
from tests.support.promise import assert_matches_a_plain_loop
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


def test_another_formula_is_refused(train, tmp_path, monkeypatch):
    module = transformers.models.mixtral.modeling_mixtral
    usual = module.load_balancing_loss_func
    monkeypatch.setattr(module, "load_balancing_loss_func", lambda *given: usual(*given) / 2)
    with pytest.raises(InputError, match=r"in an unusual way.*set output_router_logits to false"):
        train("sft", model=saved(tmp_path, "mixtral", output_router_logits=True))
