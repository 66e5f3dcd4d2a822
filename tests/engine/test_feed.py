from collections import defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
import transformers

from isotrain.engine.feed import to_device

META = torch.device("meta")


@dataclass(frozen=True)
class Frozen:
    x: object


@dataclass(slots=True)
class Slotted:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x


class MovesInPlace(Plain):
    def to(self, device):
        self.x = self.x.to(device)


class Dotted(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "kind", [Frozen, Slotted, Plain, SimpleNamespace, Dotted, namedtuple("Named", "x")]
)
def test_a_batch_keeps_its_class_and_the_original_stays_where_it_is(kind):
    batch = kind(x=[Frozen(torch.ones(2)), {"deep": (Slotted(torch.ones(2)), "text")}])
    moved = to_device(batch, META)
    assert type(moved) is kind
    assert moved.x[0].x.is_meta
    assert moved.x[1]["deep"][0].x.is_meta
    assert moved.x[1]["deep"][1] == "text"
    assert batch.x[0].x.is_cpu


def test_every_kind_of_mapping_is_moved():
    rows = {"x": torch.ones(2)}
    assert to_device(defaultdict(list, rows), META)["absent"] == []
    assert to_device(MappingProxyType(rows), META)["x"].is_meta
    assert to_device(transformers.BatchEncoding(rows), META).x.is_meta


def test_a_batch_may_move_itself_in_place():
    assert to_device(MovesInPlace(torch.ones(2)), META).x.is_meta


def test_a_dataset_that_a_batch_refers_to_is_not_moved():
    dataset = Plain(torch.ones(2))
    assert to_device(Frozen(dataset), META).x is dataset
    assert dataset.x.is_cpu
