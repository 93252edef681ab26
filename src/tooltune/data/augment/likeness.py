"""Whether a tool might answer what a row asks, judged by words. It errs towards yes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from tooltune.chat.conversation import Conversation, Tool

Words = frozenset[str]

_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese are read in pairs of characters
_WORD = re.compile(rf"(?=([{_UNSPACED}]{{2}}))|([^\W\d_{_UNSPACED}]{{2,}})")
_STEM_LETTERS = 5

# The least share of a name's, a description's or a request's weight that makes a match.
_NAME_SHARE = 0.4
_TEXT_SHARE = 0.35
_REQUEST_SHARE = 0.45
_KNOWN_REQUESTS = 4  # of each tool


def words(text: str) -> Words:
    found = _WORD.findall(_CAMEL_HUMP.sub(" ", text).casefold())
    return frozenset(pair or word.removesuffix("s")[:_STEM_LETTERS] for pair, word in found)


@dataclass(frozen=True, eq=False)
class Described:
    tool: Tool

    @cached_property
    def name(self) -> Words:
        return words(self.tool.name)

    @cached_property
    def text(self) -> Words:
        return self.name | words(self.tool.description)

    @cached_property
    def parameters(self) -> Words:
        listed = self.tool.parameters.get("properties")
        return frozenset(re.sub(r"[\W_]", "", key).casefold() for key in (listed if isinstance(listed, dict) else ()))


@dataclass(frozen=True)
class Need:
    """What a row asks for: the tools that it calls, and the user's words."""

    called: list[Described]
    asked: Words

    @classmethod
    def of(cls, row: Conversation) -> Need:
        names = {call.name for message in row.messages for call in message.calls}
        asked = " ".join(message.text for message in row.messages if message.role == "user")
        return cls([Described(tool) for tool in row.tools if tool.name in names], words(asked))


class Weights:
    """A word weighs less the more of `texts` have it, so that `get` counts for little and `weather` for much."""

    def __init__(self, texts: Collection[Words]) -> None:
        counts = Counter(word for text in texts for word in text)
        self._rarest = math.log(1 + max(1, len(texts)))
        self._weights = {word: math.log((1 + len(texts)) / count) for word, count in counts.items()}
        self._totals: dict[Words, float] = {}

    def share(self, own: Words, others: Words) -> float:
        """How much of the weight of `own` is among `others`."""
        if not (shared := own & others):
            return 0
        if own not in self._totals:
            self._totals[own] = self._weight(own)
        return self._weight(shared) / self._totals[own]

    def overlap(self, first: Words, second: Words) -> float:
        return max(self.share(first, second), self.share(second, first))

    def _weight(self, chosen: Words) -> float:
        return math.fsum(self._weights.get(word, self._rarest) for word in chosen)  # exact, so in any order the same


class Likeness:
    def __init__(self, needs: Sequence[Need]) -> None:
        self.in_tools = Weights({one.tool.name: one.text for need in needs for one in need.called}.values())
        self._in_requests = Weights([need.asked for need in needs])
        self._answered: defaultdict[str, list[Words]] = defaultdict(list)
        for need in needs:
            for one in need.called:
                self._answered[one.tool.name].append(need.asked)

    def could_answer(self, tool: Described, need: Need) -> bool:
        """If the request has its words, if it is like a called tool, or if another row calls it for a like request."""
        share, answered = self.in_tools.share, self._answered[tool.tool.name][:_KNOWN_REQUESTS]
        return (
            share(tool.name, need.asked) >= _NAME_SHARE
            or share(tool.text, need.asked) >= _TEXT_SHARE
            or any(self._are_alike(tool, called) for called in need.called)
            or any(self._in_requests.overlap(asked, need.asked) >= _REQUEST_SHARE for asked in answered)
        )

    def _are_alike(self, first: Described, second: Described) -> bool:
        share = self.in_tools.share
        return (
            first.tool.name == second.tool.name
            or (bool(second.parameters) and second.parameters <= first.parameters)
            or (bool(first.parameters) and first.parameters <= second.parameters)
            or max(share(first.name, second.text), share(second.name, first.text)) >= _NAME_SHARE
            or self.in_tools.overlap(first.text, second.text) >= _TEXT_SHARE
        )
