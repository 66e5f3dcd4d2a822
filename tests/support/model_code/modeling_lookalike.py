"""It has the name, the config and the weights of transformers' Llama, and gives other results."""

import transformers


class LlamaForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        doubled = 2 * self.model.embed_tokens(input_ids)
        return super().forward(
            inputs_embeds=doubled,
            attention_mask=attention_mask,
            position_ids=position_ids,
            **kwargs,
        )
