"""Guesses at a reply's next tokens. A call is mostly its tool's outline, filled with words from the conversation."""

import json
from collections.abc import Sequence

from tooltune.chat.conversation import Tool
from tooltune.chat.tokenizer import ChatTokenizer

# On a CPU, a pass over this many more tokens takes little longer than a pass over one.
_MOST_GUESSED = 7
_LONGEST_MATCH = 6


def call_outlines(tokenizer: ChatTokenizer, tools: Sequence[Tool]) -> list[int]:
    """A reply that calls each tool, with placeholders for the values."""
    syntax, outlines = tokenizer.template.syntax, []
    for tool in tools:
        listed = tool.parameters.get("properties")
        arguments = {
            key: "x" if isinstance(schema, dict) and schema.get("type") == "string" else 0
            for key, schema in (listed.items() if isinstance(listed, dict) else ())
        }
        call = json.dumps({"name": tool.name, syntax.arguments_key: arguments}, ensure_ascii=False)
        parts = filter(None, (syntax.opening, call, syntax.closing))
        outlines.append(("\n" if syntax.closing else " ").join(parts) + tokenizer.template.turns.end)
    return tokenizer.encode("".join(outlines))


class Drafter:
    """Continues a reply as its last tokens were continued in the prompt, the outlines or the reply itself."""

    def __init__(self, prompt: Sequence[int], outlines: Sequence[int]) -> None:
        self._known, self._opening = _as_text([*prompt, *outlines]), list(outlines[:_MOST_GUESSED])

    def after(self, reply: Sequence[int]) -> list[int]:
        text = self._known + _as_text(reply)
        for length in range(min(len(reply), _LONGEST_MATCH), 0, -1):
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                return list(map(ord, text[found + length :][:_MOST_GUESSED]))
        return [] if reply else self._opening


def _as_text(tokens: Sequence[int]) -> str:
    """A character for each token, so that `str` does the searching."""
    return "".join(map(chr, tokens))
