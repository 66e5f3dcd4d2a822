"""Work out a tag set's scheme, and find the entities in a sentence's tags."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

# What a letter means in IOBES. The others are from BILOU, BMES and BMEWO.
_ROLES = dict(zip("BIESLUMW", "BIESESIS", strict=True))
_PREFIXED = re.compile(r"(?P<letter>[BIESLUMW])([-_:](?P<type>.*))?", re.IGNORECASE | re.ASCII)
_SUFFIXED = re.compile(r"((?P<type>.*)[-_:])?(?P<letter>[BIESLUMW])", re.IGNORECASE | re.ASCII)
_OUTSIDE = {"O", "o", "0"}
_OTHER_OUTSIDE = {"_", "-", "n", "out", "outside", "other", "none"}
_NO_TYPE = "_"
"""seqeval's name for the type of an entity that is tagged with B and I alone."""
_MOST_ONE_LETTER_TYPES = 5


class Entity(NamedTuple):
    type: str
    start: int
    stop: int


class TagScheme:
    """One tag can't tell its scheme: `PER` may continue an entity, and `NOUN` is never one."""

    def __init__(self, tag_set: Collection[str]) -> None:
        tags = sorted(set(tag_set) - _OUTSIDE)
        has_outside = not _OUTSIDE.isdisjoint(tag_set)
        marked = max((_marked(tags, form) for form in (_PREFIXED, _SUFFIXED)), key=len)
        self.joins_neighbours = not marked and has_outside and _could_be_types(tags)
        """True for the IO scheme, in which `PER PER` is one entity."""
        self._parts: dict[str, tuple[str, str]] = {}
        """The role and the type of each tag that is part of an entity."""
        if marked:
            others = (tag for tag in tags if has_outside or tag.lower() not in _OTHER_OUTSIDE)
            self._parts = {tag: ("S", tag) for tag in others} | marked
        elif self.joins_neighbours:
            self._parts = {tag: ("I", tag) for tag in tags}

    @property
    def has_entities(self) -> bool:
        return bool(self._parts)

    def entities(self, tags: Sequence[str]) -> list[Entity]:
        """Read tags as the CoNLL scorer does: an I- tag that continues no entity starts one."""
        entities: list[Entity] = []
        open_type = None
        for position, tag in enumerate(tags):
            if tag not in self._parts:
                open_type = None
                continue
            role, kind = self._parts[tag]
            if kind == open_type and role in "IE":
                entities[-1] = entities[-1]._replace(stop=position + 1)
            else:
                entities.append(Entity(kind, position, position + 1))
            open_type = kind if role in "BI" else None
        return entities


def _marked(tags: list[str], form: re.Pattern[str]) -> dict[str, tuple[str, str]]:
    """Split tags into a role and a type. Return none if some only happen to have the form."""
    found = {tag: match for tag in tags if (match := form.fullmatch(tag))}
    letters = {match["letter"].upper() for match in found.values()}
    typed = {match["letter"].upper() for match in found.values() if match["type"]}
    if len(found) == len(tags):
        is_scheme = bool(typed or letters & {"B", "I"})
    else:
        is_scheme = typed >= {"B", "I"} or (
            len(found) >= len(tags) / 2 and bool(typed & {"B", "I"})
        )
    return {
        tag: (_ROLES[match["letter"].upper()], match["type"] or _NO_TYPE)
        for tag, match in found.items()
        if is_scheme
    }


def _could_be_types(tags: list[str]) -> bool:
    """False for numbers, and for sets of one-letter parts of speech that happen to include O."""
    one_letter = sum(len(tag) == 1 for tag in tags)
    return one_letter <= _MOST_ONE_LETTER_TYPES and any(c.isalpha() for tag in tags for c in tag)
