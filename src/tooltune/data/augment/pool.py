"""Neighbouring training rows, as a source of tools, requests and values for one another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import NamedTuple

from tooltune.chat.conversation import Conversation, Message, Tool
from tooltune.data.augment import languages
from tooltune.data.augment.likeness import Described, Likeness, Need
from tooltune.data.augment.repeats import Repeater

_DRAWS = 24
# Of the draws that look for a row on a related topic. Unrelated ones alone would make the choice too easy.
_RELATED_SHARE = 0.8


class Refusal(NamedTuple):
    messages: tuple[Message, ...]
    withheld: set[int]  # places in the listing that must be left out


class Pool:
    def __init__(self, rows: Sequence[Conversation], refusal_text: str | None) -> None:
        self._rows, self._refusal_text = rows, refusal_text
        self._needs = [Need.of(row) for row in rows]
        self._likeness = Likeness(self._needs)
        self._topics = [need.asked.union(*(tool.text for tool in need.called)) for need in self._needs]
        # Only a tool that was called is known to have a sound schema and a purpose.
        self._callers = [index for index, need in enumerate(self._needs) if need.called]
        self._by_word: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self._by_size: defaultdict[int, list[int]] = defaultdict(list)
        for index in self._callers:
            size = len(self._needs[index].called)
            self._by_size[size].append(index)
            for word in self._topics[index]:
                self._by_word[size, word].append(index)

    def with_distractors(self, index: int, count: int, random: Random) -> Conversation:
        """A row without a call gets none, as nothing tells which tools would answer it."""
        row, need = self._rows[index], self._needs[index]
        tools = list(row.tools)
        for _ in range(count if need.called else 0):
            for other in self._draws(index, random):
                drawn = random.choice(self._needs[other].called)
                is_new = all(drawn.tool.name.casefold() != tool.name.casefold() for tool in tools)
                if is_new and not self._likeness.could_answer(drawn, need):
                    tools.insert(random.randint(0, len(tools)), drawn.tool)
                    break
        return replace(row, tools=tuple(tools))

    def refusal(self, index: int, tools: Sequence[Tool], random: Random) -> Refusal | None:
        """Another row's request that none of `tools` answers; failing that, the row's own without its tools."""
        listing = list(map(Described, tools))
        system = tuple(message for message in self._rows[index].messages[:1] if message.role == "system")

        def answering(asker: int) -> Iterator[int]:
            return (
                place for place, tool in enumerate(listing) if self._likeness.could_answer(tool, self._needs[asker])
            )

        for other in self._draws(index, random):
            if other in self._declined and next(answering(other), None) is None:
                return Refusal(system + self._declined[other], set())
        if index in self._declined and len(withheld := set(answering(index))) < len(listing):
            return Refusal(system + self._declined[index], withheld)
        return None

    def with_repeats(self, index: int, row: Conversation, random: Random) -> Conversation:
        """Only where some row calls in parallel. Elsewhere the user's program may expect one call a turn."""
        if self._has_parallel_calls and (phrases := self._phrases.get(index)):
            return self._repeater.repeated(row, phrases.conjunction, random)
        return row

    @cached_property
    def _has_parallel_calls(self) -> bool:
        return any(len(message.calls) > 1 for row in self._rows for message in row.messages)

    @cached_property
    def _repeater(self) -> Repeater:
        return Repeater(self._rows)

    @cached_property
    def _requests(self) -> dict[int, Message]:
        """Of each row that opens with a request and its call."""
        requests = {}
        for index in self._callers:
            match [message for message in self._rows[index].messages[:3] if message.role != "system"]:
                case [Message(role="user") as request, reply, *_] if reply.calls and reply.is_target:
                    requests[index] = request
        return requests

    @cached_property
    def _phrases(self) -> dict[int, languages.Phrases]:
        found = languages.for_requests([request.text for request in self._requests.values()])
        return {index: phrases for index, phrases in zip(self._requests, found, strict=True) if phrases}

    @cached_property
    def _declined(self) -> dict[int, tuple[Message, ...]]:
        return {
            index: (self._requests[index], Message("assistant", self._refusal_text or self._phrases[index].refusal))
            for index in (self._requests if self._refusal_text else self._phrases)
        }

    def _draws(self, index: int, random: Random) -> Iterator[int]:
        """Rows to borrow from: related ones, then others that call as many tools, then any.

        If refused requests asked for more or fewer things than answered ones, their length would give the answer away.
        """
        topic, size = self._topics[index], len(self._needs[index].called)
        peers = self._by_size[size]
        if random.random() < _RELATED_SHARE:
            sharers = (self._by_word[size, word] for word in sorted(topic))
            few = [rows for rows in sharers if 1 < len(rows) <= max(2, len(peers) // 10)]
            drawn = {random.choice(random.choice(few)) for _ in range(_DRAWS if few else 0)}
            yield from sorted(
                drawn, key=lambda other: (-self._likeness.in_tools.share(self._topics[other], topic), other)
            )
        for rows in filter(None, (peers, self._callers)):
            yield from random.choices(rows, k=_DRAWS)
