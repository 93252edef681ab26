"""The one type that every source format becomes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tooltune.errors import RowError

Role = Literal["system", "user", "assistant", "tool"]
JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: JsonObject = field(default_factory=lambda: {"type": "object", "properties": {}})
    # For a Python function: converts a call's arguments, and gives what runs it.
    bind: Callable[[JsonObject], Callable[[], Any]] | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def from_function(function: Callable[..., Any]) -> Tool:
        """The schema comes from its type hints, defaults and docstring."""
        from tooltune.chat.functions import tool_of

        return tool_of(function)

    @property
    def schema(self) -> JsonObject:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: JsonObject

    def to_openai(self, encode_arguments: bool = False) -> JsonObject:
        arguments = json.dumps(self.arguments, ensure_ascii=False) if encode_arguments else self.arguments
        return {"name": self.name, "arguments": arguments}


@dataclass(frozen=True)
class Message:
    role: Role
    text: str = ""
    calls: tuple[Call, ...] = ()
    trained: bool = True  # false keeps an assistant turn as context only

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.trained


@dataclass(frozen=True)
class Chat:
    """Messages and tools as they come. A live one may hold a model's call of a tool that does not exist."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()

    def to_openai(self, *, encode_arguments: bool = False) -> JsonObject:
        """`messages` and `tools`. Chat templates take arguments as objects; the OpenAI API takes them encoded."""
        messages: list[JsonObject] = []
        unanswered: list[str] = []
        for index, message in enumerate(self.messages):
            entry: JsonObject = {"role": message.role, "content": message.text}
            if message.calls:
                unanswered = [f"call_{index}_{number}" for number in range(len(message.calls))]
                entry["tool_calls"] = [
                    {"id": call_id, "type": "function", "function": call.to_openai(encode_arguments)}
                    for call_id, call in zip(unanswered, message.calls, strict=True)
                ]
            if message.role == "tool" and unanswered:
                entry["tool_call_id"] = unanswered.pop(0)
            if not message.trained:
                entry["weight"] = 0
            messages.append(entry)
        return {"messages": messages, "tools": [{"type": "function", "function": tool.schema} for tool in self.tools]}


@dataclass(frozen=True)
class Conversation(Chat):
    """Results follow the turn that made the calls, in call order. Only the opening turn may be a result of no call."""

    def __post_init__(self) -> None:
        names = set()
        for tool in self.tools:
            if tool.name in names:
                raise RowError("duplicate tool", f"{tool.name} is declared twice, differently")
            names.add(tool.name)
        unanswered, opening = 0, True
        for number, message in enumerate(self.messages, 1):
            if message.role == "tool":
                if not unanswered and not opening:
                    raise RowError("result without a call", f"message {number} answers no call")
                unanswered = max(0, unanswered - 1)
            elif message.role != "system":
                unanswered, opening = len(message.calls), False
            if message.role == "assistant" and not message.text and not message.calls:
                raise RowError("empty turn", f"assistant message {number} has neither text nor calls")
            for call in message.calls:
                if call.name not in names:
                    raise RowError("undeclared tool", f"message {number}: {call.name} is not among the row's tools")
