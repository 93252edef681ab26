"""The parts that formats have in common: tools, calls, text, and a conversation under construction."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from tooltune.chat.conversation import Call, JsonObject, Message, Role, Tool
from tooltune.data.json_values import as_list, as_object
from tooltune.errors import RowError

# `calls` is a turn whose whole text is one or more calls, as DiTy and ShareGPT write them.
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "model", "gpt"),
    "calls": ("function_call", "tool_call"),
    "tool": ("tool", "function", "function_response", "tool_response", "observation", "ipython"),
}
_ROLE_BY_NAME = {name: role for role, names in _ROLES.items() for name in names}


@dataclass
class Draft:
    tools: tuple[Tool, ...]
    messages: list[Message] = field(default_factory=list)

    @classmethod
    def of_row(cls, row: JsonObject) -> Draft:
        """Starts with the row's `tools` or `functions`, and its `system` column."""
        draft = cls(read_tools(row.get("tools")) or read_tools(row.get("functions")))
        draft.add("system", read_text(row.get("system"), "the system column"))
        return draft

    def add(self, role: Role, text: str, calls: tuple[Call, ...] = (), *, trained: bool = True) -> None:
        if role == "assistant":
            # Leading space would merge with the last token of the prompt.
            self.messages.append(Message(role, text.strip(), calls, trained))
        elif role != "system" or (text and Message(role, text) not in self.messages[-1:]):
            self.messages.append(Message(role, text))

    def add_calls(self, calls: tuple[Call, ...], *, trained: bool = True) -> None:
        """Calls that follow an assistant turn directly belong to it."""
        last = self.messages[-1] if self.messages else None
        if last and last.role == "assistant" and last.trained == trained:
            self.messages[-1] = replace(last, calls=last.calls + calls)
        else:
            self.add("assistant", "", calls, trained=trained)


def read_role(value: Any, where: str) -> Any:
    name = str(value).strip().lower().replace("-", "_")
    if name not in _ROLE_BY_NAME:
        raise RowError("unknown role", f"{where} has the role {value}")
    return _ROLE_BY_NAME[name]


def read_text(value: Any, where: str) -> str:
    match value:
        case None:
            return ""
        case str():
            return value
        case list() if all(_is_text_part(part) for part in value):
            return "".join(part["text"] for part in value)
    raise RowError("wrong shape", f"{where} holds something other than text")


def read_result(value: Any) -> str:
    """A result may be any JSON value."""
    if isinstance(value, str) or (isinstance(value, list) and value and all(map(_is_text_part, value))):
        return read_text(value, "a result")
    return json.dumps(value, ensure_ascii=False)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def read_flag(value: Any, what: str) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "1", "1.0", "yes", "false", "0", "0.0", "no", "none", ""):
        raise RowError("wrong shape", f"{what} is {value}, which is neither true nor false")
    return text in ("true", "1", "1.0", "yes")


def is_trained(message: JsonObject, where: str) -> bool:
    return message.get("weight") is None or read_flag(message["weight"], f"the weight of {where}")


def read_tools(value: Any) -> tuple[Tool, ...]:
    """A tool that is listed twice in the same words is kept once."""
    tools: dict[str, list[Tool]] = {}
    for entry in as_list(value, "the tool listing"):
        name, schema = _named(entry, "a tool")
        parameters = as_object(schema.get("parameters") or schema.get("input_schema"), f"the schema of {name}")
        description = read_text(schema.get("description"), f"the description of {name}")
        tool = Tool(name, description, parameters) if parameters else Tool(name, description)
        if tool not in tools.setdefault(name, []):
            tools[name].append(tool)
    return tuple(tool for namesakes in tools.values() for tool in namesakes)


def read_calls(value: Any, where: str) -> tuple[Call, ...]:
    calls = []
    for entry in as_list(value, f"the call in {where}"):
        name, call = _named(entry, f"the call in {where}")
        keys = [key for key in ("arguments", "parameters", "args", "input") if key in call]
        if not keys and (others := call.keys() - {"name", "id", "type"}):
            raise RowError("wrong shape", f"the call in {where} has {', '.join(sorted(others))} but no arguments")
        calls.append(Call(name, as_object(call[keys[0]], f"the argument list of {name} in {where}") if keys else {}))
    return tuple(calls)


def _named(entry: Any, what: str) -> tuple[str, JsonObject]:
    """Takes off OpenAI's `function` wrapper."""
    wrapper = as_object(entry, what)
    inner = as_object(wrapper["function"], what) if "function" in wrapper else wrapper
    name = inner.get("name")
    if not isinstance(name, str) or not name.strip():
        raise RowError("wrong shape", f"{what} has no name")
    return name, inner
