"""Models that come with their own code. Each module leaves a mark when it is imported."""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers

from isotrain.models.remote_code import PACKAGE_PREFIX
from tests.support import photographs
from tests.support.tiny import LABELS, WORDS, build

CODE = Path(__file__).with_name("model_code")
TOY_CLASSES = {
    "AutoConfig": "configuration_toy.ToyConfig",
    "AutoModel": "modeling_toy.ToyModel",
    "AutoModelForCausalLM": "modeling_toy.ToyForCausalLM",
    "AutoModelForSequenceClassification": "modeling_toy.ToyForSequenceClassification",
}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def trusted(auto_class, folder):
    """As a user loads it, without isotrain."""
    return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=True)


class RemoteModels:
    def __init__(self, folder):
        self.folder, self._mark = folder, folder / "imported"

    @property
    def was_imported(self):
        return self._mark.exists()

    def forget(self):
        """Make it as if this process had imported none of the code."""
        self._mark.unlink(missing_ok=True)
        for name in [*sys.modules]:
            if name.startswith((PACKAGE_PREFIX, "transformers_modules.")):
                del sys.modules[name]

    def add_code(self, folder, *modules):
        folder.mkdir(parents=True, exist_ok=True)
        for module in modules:
            mark = f"\nopen({str(self._mark)!r}, 'a').close()\n"
            (folder / f"{module}.py").write_text((CODE / f"{module}.py").read_text() + mark)
        return folder

    def toy(self, head="AutoModelForCausalLM", name="toy", **changes):
        """Its config, its model and its tokenizer are all unknown to transformers."""
        folder = self.add_code(self.folder / name, "configuration_toy", "modeling_toy", "layers")
        words = self.add_tokenizer(folder)
        settings = {"model_type": "toy", "auto_map": TOY_CLASSES, "vocab_size": len(words)}
        settings |= {"initializer_range": 0.3, "eos_token_id": 0} | changes
        if "Classification" in head:
            settings["id2label"] = dict(enumerate(LABELS))
            settings["label2id"] = {label: number for number, label in enumerate(LABELS)}
        (folder / "config.json").write_text(json.dumps(settings))
        torch.manual_seed(0)
        config = trusted("AutoConfig", folder)
        model = getattr(transformers, head).from_config(config, trust_remote_code=True)
        model.save_pretrained(folder)
        self.forget()
        return folder

    def add_tokenizer(self, folder):
        words = ["<end>", "<unk>", *WORDS, "User:", "Assistant:"]
        (self.add_code(folder, "tokenization_toy") / "words.txt").write_text("\n".join(words))
        classes = {"AutoTokenizer": ["tokenization_toy.ToyTokenizer", None]}
        settings = {"tokenizer_class": "ToyTokenizer", "auto_map": classes}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return words

    def lookalike(self):
        """transformers can load it as a Llama, and its code computes something else."""
        folder = self.add_code(self.folder / "lookalike", "modeling_lookalike")
        torch.manual_seed(0)
        for part in build("llama", 0.0):
            part.save_pretrained(folder)
        classes = {"AutoModelForCausalLM": "modeling_lookalike.LlamaForCausalLM"}
        edit(folder / "config.json", auto_map=classes)
        return folder

    def image_model(self):
        folder = self.add_code(photographs.write_model(self.folder / "vit"), "image_processing_toy")
        edit(
            folder / "preprocessor_config.json",
            image_processor_type="NegativeImageProcessor",
            auto_map={"AutoImageProcessor": "image_processing_toy.NegativeImageProcessor"},
        )
        return folder

    def move_code(self, model, repository):
        """Leave `model` with no model code of its own. Returns the folder that now has it."""
        (folder := self.folder / "elsewhere").mkdir()
        for module in ("configuration_toy", "modeling_toy", "layers"):
            shutil.move(model / f"{module}.py", folder)
        classes = {auto: f"{repository}--{name}" for auto, name in TOY_CLASSES.items()}
        edit(model / "config.json", auto_map=classes)
        return folder
