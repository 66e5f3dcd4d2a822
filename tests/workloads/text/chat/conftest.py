from dataclasses import dataclass

import numpy as np
import pytest
import transformers

from isotrain.config.commands import TrainOptions
from isotrain.config.layout import Placement
from isotrain.events import Notice
from isotrain.workers.in_process import InProcessLauncher
from isotrain.workloads.text.inputs import open_inputs
from isotrain.workloads.text.tokenized import tokenize_all
from tests.support.tiny import byte_tokenizer
from tests.workloads.text.chat.templates import EVERYTHING


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    size = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **size)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@dataclass
class Prepared:
    task: object
    examples: list
    notices: list

    @property
    def shown(self):
        return [self.task.describe_example(example) for example in self.examples]

    @property
    def said(self):
        return "\n".join(self.notices)

    @property
    def warnings(self):
        return [notice for notice in self.notices if not notice.startswith("Task: ")]


@pytest.fixture
def prepare(byte_model):
    """`prepare(rows, template)`: what a run would train on, and what it would say first."""

    def prepare(rows, template=EVERYTHING, **changes):
        given = {"model": byte_model, "train_data": rows, "chat_template": template}
        options, events = TrainOptions(**given | changes), []
        inputs = open_inputs(options, events.append)
        launcher = InProcessLauncher(Placement())
        cache = tokenize_all(inputs, launcher, options, events.append).train[""]
        notices = [event.text for event in events if isinstance(event, Notice)]
        return Prepared(inputs.task, cache.read(np.arange(len(cache))), notices)

    return prepare
