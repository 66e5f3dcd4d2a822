from transformers import PreTrainedConfig


class ToyConfig(PreTrainedConfig):
    model_type = "toy"

    def __init__(self, vocab_size=48, hidden_size=16, dropout=0.0, use_cache=False, **kwargs):
        self.vocab_size, self.hidden_size, self.dropout = vocab_size, hidden_size, dropout
        self.num_hidden_layers, self.max_position_embeddings = 2, 64
        self.use_cache = use_cache
        super().__init__(**kwargs)
