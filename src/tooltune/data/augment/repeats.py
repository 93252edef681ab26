"""Makes a request ask for one of its calls again with other values, as in "the weather in Oslo and Lima"."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from random import Random
from typing import NamedTuple

from tooltune.chat.conversation import Call, Conversation
from tooltune.data.augment.mentions import SENTENCE_GAP, Mention, Value, mentions
from tooltune.data.checks import problem

_EXTRA_CALLS = (1, 1, 1, 2, 2, 3)
_DRAWS = 8
_OPENERS, _CLOSERS = "'\"«“$€£#", "'\"»”%"


class _Part(NamedTuple):
    """Of a request, to be said again."""

    start: int
    stop: int
    mentions: list[Mention]
    is_sentence: bool

    def rewritten(self, request: str, values: dict[str, Value]) -> str:
        text, position = "", self.start
        for mention in self.mentions:
            text += request[position : mention.start] + str(values[mention.key])
            position = mention.stop
        return text + request[position : self.stop]


class Repeater:
    """Takes the other values from what `rows` give to a parameter of the same name."""

    def __init__(self, rows: Iterable[Conversation]) -> None:
        self._values: defaultdict[tuple[str, type], list[Value]] = defaultdict(list)
        for row in rows:
            for request, reply in pairwise(row.messages):
                for one in mentions(request.text, reply.calls):
                    self._values[one.key, type(one.value)].append(one.value)

    def repeated(self, row: Conversation, conjunction: str, random: Random) -> Conversation:
        """A row that goes on after its calls stays as it is, since the new calls would have no results."""
        if [message.role for message in row.messages[row.messages[0].role == "system" :]] != ["user", "assistant"]:
            return row
        *system, request, reply = row.messages
        if reply.text:  # it may speak of the calls
            return row
        joiner = rf"(?:,|\b{conjunction}\b)"
        for part in _parts(request.text, reply.calls, joiner, random):
            place = part.mentions[0].call
            call = reply.calls[place]
            parameters = next(tool.parameters for tool in row.tools if tool.name == call.name)
            texts, calls = [request.text[part.start : part.stop]], [call]
            for _ in range(random.choice(_EXTRA_CALLS)):
                said = " ".join([request.text, *texts]).casefold()
                values = {one.key: self._other(one, said, joiner, random) for one in part.mentions}
                again = Call(call.name, call.arguments | values)
                if again not in calls and not problem(again.arguments, parameters):
                    texts.append(part.rewritten(request.text, values))
                    calls.append(again)
            if len(calls) > 1:
                joined = " ".join(texts) if part.is_sentence else f"{', '.join(texts[:-1])} {conjunction} {texts[-1]}"
                request = replace(request, text=request.text[: part.start] + joined + request.text[part.stop :])
                reply = replace(reply, calls=(*reply.calls[:place], *calls, *reply.calls[place + 1 :]))
                return replace(row, messages=(*system, request, reply))
        return row

    def _other(self, mention: Mention, said: str, joiner: str, random: Random) -> Value:
        """A value that has not been said; failing that, the same."""
        drawn = random.choices(self._values[mention.key, type(mention.value)] or [mention.value], k=_DRAWS)
        if not isinstance(mention.value, str):
            decimals = len(str(mention.value).partition(".")[2])
            drawn.append(round(mention.value + random.randint(1, 9) * 10**-decimals, decimals))
        new = (value for value in drawn if str(value).casefold() not in said and not re.search(joiner, str(value)))
        return next(new, mention.value)


def _parts(request: str, calls: Sequence[Call], joiner: str, random: Random) -> Iterator[_Part]:
    """In random order, sentences and runs of values whose repeat can be read in one way only."""
    found, gaps = mentions(request, calls), list(SENTENCE_GAP.finditer(request))
    for chosen in random.sample(found, len(found)):
        start = max((gap.end() for gap in gaps if gap.end() <= chosen.start), default=0)
        stop = min((gap.start() for gap in gaps if gap.start() >= chosen.stop), default=len(request))
        near = [one for one in found if start <= one.start < stop]
        # With several calls, only their values tell which one a sentence is about.
        if any(one.call != chosen.call for one in near) or [c.name for c in calls].count(calls[chosen.call].name) > 1:
            continue
        has_all_values = near == [one for one in found if one.call == chosen.call]
        are_others_elsewhere = len({one.call for one in found}) == len(calls)
        if has_all_values and are_others_elsewhere and request[stop - 1] in ".!?" and random.random() < 0.5:
            yield _Part(start, stop, near, is_sentence=True)
        run = near[near.index(chosen) :]
        run = run[: random.randint(1, len(run))]
        first = len(request[: chosen.start].rstrip(_OPENERS))
        last = len(request) - len(request[run[-1].stop :].lstrip(_CLOSERS))
        # In "add 3 and 4", one more number would be taken for a third term.
        is_in_list = (
            re.search(rf"{joiner}(?:\s+\w+)?\s*$", request[start:first])
            or re.match(rf"\s*{joiner}", request[last:stop])
            or re.search(joiner, request[first:last])
        )
        if not is_in_list:
            yield _Part(first, last, run, is_sentence=False)
