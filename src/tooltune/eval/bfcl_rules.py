"""The Berkeley Function Calling Leaderboard's rules for Python answers, oddities included.

An answer lists the allowed values of each argument, where "" means that it may be left out. A test holds these rules
against the leaderboard's own checker.
"""

import re
from collections.abc import Sequence
from typing import Any

from tooltune.chat.conversation import Call, JsonObject

_TYPES = {
    "string": str,
    "any": str,
    "integer": int,
    "float": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
}
_IGNORED_IN_TEXT = re.compile(r"[ ,./\-_*^]")


def accepts(calls: Sequence[Call], answers: Sequence[Call], schemas: dict[str, JsonObject]) -> bool:
    """Each answer in turn takes the first call that suits it, even where a later answer then finds none."""
    unused = list(calls)
    for answer in answers:
        place = next((at for at, call in enumerate(unused) if _suits(call, answer, schemas[answer.name])), None)
        if place is None:
            return False
        del unused[place]
    return not unused


def _suits(call: Call, answer: Call, schema: JsonObject) -> bool:
    needed = {*schema.get("required", []), *(key for key, allowed in answer.arguments.items() if "" not in allowed)}
    return call.name == answer.name and needed <= call.arguments.keys() == suitable_keys(call, answer, schema)


def suitable_keys(call: Call, answer: Call, schema: JsonObject) -> set[str]:
    known = schema["properties"].keys() & answer.arguments.keys() & call.arguments.keys()
    return {key for key in known if _is_allowed(call.arguments[key], answer.arguments[key], schema["properties"][key])}


def _is_allowed(value: Any, allowed: list[Any], schema: JsonObject) -> bool:
    declared = _TYPES.get(schema.get("type", ""))
    item = _TYPES.get(schema.get("items", {}).get("type", "")) if declared is list else None
    if declared is float and type(value) is int and value.bit_length() < 1000:
        value = float(value)
    answered = _first_type(allowed)
    has_type = type(value) is declared
    if type(value) not in (declared, answered):
        return False
    if has_type and item and not any(_items_fit(value, one, item) for one in allowed):
        return False
    # An answer of another type than the schema's stands for a variable, and is compared exactly.
    if not has_type or answered not in (None, declared):
        return value in allowed
    if declared is dict:
        return any(_object_suits(value, one) for one in allowed)
    if item is dict:
        return any(len(one) == len(value) and all(map(_object_suits, value, one, strict=True)) for one in allowed)
    if declared is list:
        return _loose(value) in map(_loose, allowed)
    return _loose([value])[0] in _loose(allowed)


def _first_type(allowed: list[Any]) -> type | None:
    return next((type(one) for one in allowed if one != ""), None)


def _items_fit(items: Any, answer: Any, declared: type) -> bool:
    return not isinstance(answer, list) or all(type(item) in (declared, _first_type(answer)) for item in items)


def _object_suits(value: Any, answer: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(answer, dict)
        and all(key in value or "" in allowed for key, allowed in answer.items())
        and all(_loose([item])[0] in _loose(answer.get(key, [])) for key, item in value.items())
    )


def _loose(values: Any) -> list[Any]:
    """Only text at this level is loosened."""
    return [_IGNORED_IN_TEXT.sub("", one).lower().replace("'", '"') if isinstance(one, str) else one for one in values]
