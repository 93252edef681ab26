"""Finds where a request spells out the arguments of its calls."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tooltune.chat.conversation import Call

Value = str | int | float

SENTENCE_GAP = re.compile(r"(?<=[.!?])\s+(?=[^\sa-z])|\s*\n\s*")
_MAX_VALUE_LENGTH = 40  # a longer one is prose, which a conjunction would only continue
_MAX_REQUEST_LENGTH = 4000


class Mention(NamedTuple):
    start: int
    stop: int
    call: int
    key: str
    value: Value


def mentions(request: str, calls: Sequence[Call]) -> list[Mention]:
    """In order, of the short values that stand in the request once, whole, and in no other argument."""
    if len(request) > _MAX_REQUEST_LENGTH:
        return []
    found, arguments = [], " ".join(str(value) for call in calls for value in call.arguments.values()).casefold()
    for number, call in enumerate(calls):
        for key, value in call.arguments.items():
            if type(value) in (str, int, float) and _is_short(text := str(value)):
                starts = list(_whole_occurrences(text, request))
                if len(starts) == 1 and arguments.count(text.casefold()) == 1:
                    found.append(Mention(starts[0], starts[0] + len(text), number, key, value))
    found.sort()
    overlapping = {one for first, second in pairwise(found) if second.start < first.stop for one in (first, second)}
    return [one for one in found if one not in overlapping]


def _is_short(text: str) -> bool:
    return 0 < len(text) <= _MAX_VALUE_LENGTH and text == text.strip() and not SENTENCE_GAP.search(f"{text} A")


def _whole_occurrences(text: str, within: str) -> Iterator[int]:
    """Not as a part of a word, a number, a date or a path."""
    start = -1
    while (start := within.find(text, start + 1)) >= 0:
        before, after = within[max(0, start - 2) : start], within[start + len(text) : start + len(text) + 2]
        if not re.search(r"[\w/@-]$|\w[.,:']$", before) and not re.match(r"[\w/@-]|[.,:']\w", after):
            yield start
