"""A trained head's rows follow their labels, whatever the family calls its output layer."""

import copy

import pytest
import torch
import transformers

from isotrain.models.building import Architecture

SEQUENCE, TOKEN = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
SIZE = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZE |= {"intermediate_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXTRAS = {
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2}
    | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
    "distilbert": {"hidden_dim": 8},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
}
OUTPUT_LAYERS = {
    ("bert", SEQUENCE): "classifier",
    ("roberta", SEQUENCE): "classifier.out_proj",
    ("distilbert", SEQUENCE): "classifier",
    ("gpt2", SEQUENCE): "score",
    ("llama", SEQUENCE): "score",
    ("bart", SEQUENCE): "classification_head.out_proj",
    ("modernbert", SEQUENCE): "classifier",
    ("bert", TOKEN): "classifier",
    ("llama", TOKEN): "score",
}
TOKENS = torch.randint(3, 30, (64, 6), generator=torch.Generator().manual_seed(0))
TOKENS[:, -1] = 2


@pytest.fixture
def stored(tmp_path):
    """Save a model with three labels. Return it, and a function that loads it with others."""

    def save(family="bert", auto_class=SEQUENCE, dtype=torch.float32):
        settings = SIZE | {"initializer_range": 0.5, "num_labels": 3} | EXTRAS.get(family, {})
        config = transformers.AutoConfig.for_model(family, **settings)
        torch.manual_seed(0)
        model = Architecture(auto_class, config).fresh().eval()
        for name, parameter in model.named_parameters():
            if parameter.shape == (3,):
                model.get_parameter(name).data.normal_(std=0.1)
        model.to(dtype).save_pretrained(tmp_path)

        def load(names, head_ids):
            wanted = copy.deepcopy(config)
            wanted.id2label = dict(enumerate(names))
            return Architecture(auto_class, wanted, head_ids).pretrained(tmp_path)

        return model, load

    return save


@pytest.mark.parametrize(("family", "auto_class"), OUTPUT_LAYERS)
def test_known_labels_keep_their_scores_and_added_ones_never_win(stored, family, auto_class):
    model, load = stored(family, auto_class)
    loaded = load("abcde", [4, 0, 2])
    before, after = model(TOKENS).logits, loaded.model(TOKENS).logits
    torch.testing.assert_close(after[..., [4, 0, 2]], before)
    assert torch.equal(after.argmax(-1), torch.tensor([4, 0, 2])[before.argmax(-1)])
    assert loaded.new_weights == []
    assert Architecture(auto_class, model.config).output_layers() == [
        OUTPUT_LAYERS[family, auto_class]
    ]


def test_the_relabelled_model_computes_its_own_loss_and_tells_added_labels_apart(stored):
    model = stored()[1]("abcde", [4, 0, 2]).model
    model(TOKENS[:2], labels=torch.tensor([1, 3])).loss.backward()
    assert model.config.id2label == dict(enumerate("abcde"))
    assert not torch.allclose(model.classifier.weight.grad[1], model.classifier.weight.grad[3])


def test_a_retired_label_has_no_part_in_an_added_one(stored):
    model, load = stored()
    rows = load("abc", [2, None, 1]).model.classifier.weight
    old = model.classifier.weight
    torch.testing.assert_close(rows, torch.stack([(old[0] + old[2]) / 2, old[2], old[0]]))


def test_each_added_label_starts_halfway_between_its_own_two_labels(stored):
    model, load = stored()
    rows, old = load("abcde", [0, 1, 2]).model.classifier.weight, model.classifier.weight
    torch.testing.assert_close(rows[3:], torch.stack([old[0] + old[1], old[1] + old[2]]) / 2)


def test_a_lone_known_label_still_wins_where_it_won(stored):
    model, load = stored("gpt2")
    winners = model(TOKENS).logits.argmax(-1)
    lone = int(winners.mode().values)
    loaded = load("ab", [1 if row == lone else None for row in range(3)])
    assert loaded.model(TOKENS).logits.argmax(-1)[winners == lone].eq(1).all()


def test_rows_that_are_stored_in_bf16_are_kept_exactly(stored):
    model, load = stored("llama", dtype=torch.bfloat16)
    assert torch.equal(load("abcd", [3, 2, 1]).model.score.weight[[3, 2, 1]], model.score.weight)


def test_a_head_with_no_known_label_is_drawn_anew_and_its_hidden_layer_is_kept(stored):
    model, load = stored("roberta")
    loaded = load("abc", [None] * 3)
    head = loaded.model.classifier
    assert loaded.new_weights == ["classifier.out_proj.bias", "classifier.out_proj.weight"]
    assert not torch.isin(head.out_proj.weight, model.classifier.out_proj.weight).any()
    assert head.out_proj.weight.std().item() == pytest.approx(0.5, rel=0.3)
    assert torch.equal(head.dense.weight, model.classifier.dense.weight)
