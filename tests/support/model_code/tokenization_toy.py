from pathlib import Path

from transformers import PreTrainedTokenizer


class ToyTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "words.txt"}  # noqa: RUF012
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def __init__(self, vocab_file, **kwargs):
        self.words = Path(vocab_file).read_text().split()
        super().__init__(**{"eos_token": "<end>", "unk_token": "<unk>"} | kwargs)

    @property
    def vocab_size(self):
        return len(self.words)

    def get_vocab(self):
        return {word: n for n, word in enumerate(self.words)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return text.split()

    def _convert_token_to_id(self, token):
        return self.words.index(token if token in self.words else "<unk>")

    def _convert_id_to_token(self, index):
        return self.words[index]

    def save_vocabulary(self, save_directory, filename_prefix=None):
        path = Path(save_directory, "words.txt")
        path.write_text("\n".join(self.words))
        return (str(path),)
