"""Find the entities in a sentence's tags, in the IOB, IOB2, IOBES and BILOU schemes."""

from collections.abc import Sequence
from typing import NamedTuple

_OPENS, _CLOSES = "BSU", "ESLU"


class Entity(NamedTuple):
    type: str
    start: int
    stop: int


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Read tags as the CoNLL scorer does: an I- tag that continues no entity starts one.

    A tag without a prefix, such as a part of speech, is an entity of one word.
    """
    entities: list[Entity] = []
    open_type = None
    for position, tag in enumerate(tags):
        if tag == "O":
            open_type = None
            continue
        prefixed = tag[1:2] == "-" and tag[0] in "BIESLU"
        prefix, kind = (tag[0], tag[2:]) if prefixed else ("S", tag)
        if kind == open_type and prefix not in _OPENS:
            entities[-1] = entities[-1]._replace(stop=position + 1)
        else:
            entities.append(Entity(kind, position, position + 1))
        open_type = None if prefix in _CLOSES else kind
    return entities
