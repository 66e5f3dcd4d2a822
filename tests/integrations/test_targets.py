import pytest
import torch
import transformers as hf

from isotrain.integrations.targets import counter_for

SIZE = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BART = {"vocab_size": 11, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZE)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZE, intermediate_size=8)),
    "masked": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZE)),
    "tokens": lambda: hf.GPT2ForTokenClassification(hf.GPT2Config(**SIZE)),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)),
    "bart-decoder": lambda: hf.BartForCausalLM(hf.BartConfig(**BART)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_count_is_the_number_of_positions_that_the_loss_depends_on(name):
    model = MODELS[name]().eval()
    labels = torch.tensor([[1, 0, 1, -100], [-100, 1, 0, 1]])
    head = getattr(model, "classifier", None) or model.get_output_embeddings()
    logits = []
    head.register_forward_hook(lambda _module, _inputs, output: logits.append(output))
    loss = model(input_ids=torch.full((2, 4), 3), labels=labels).loss
    used = torch.autograd.grad(loss, logits)[0].abs().sum(-1).count_nonzero()
    assert counter_for([torch.nn.Sequential(model)], None)({"labels": labels}, 2) == used


@pytest.mark.parametrize(
    "batch", [(torch.ones(3), torch.ones(3)), {"labels": torch.ones(3, 5)}, {"x": torch.ones(3)}]
)
def test_without_integer_labels_the_rows_are_counted(batch):
    assert counter_for([], None)(batch, 3) == 3
