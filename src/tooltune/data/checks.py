"""Holds each call against its tool's schema, and puts its arguments in the order that a server will ask for."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jsonschema_rs
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import UnknownType, best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from tooltune.chat.conversation import Call, Conversation, JsonObject
from tooltune.errors import RowError

_META_SCHEMA = jsonschema_rs.Draft202012Validator(Draft202012Validator.META_SCHEMA)
_MAX_DETAIL = 200
_CAUSES = {"required": "missing argument", "type": "mistyped argument", "additionalProperties": "unknown argument"}


def checked(conversation: Conversation) -> Conversation:
    if not any(message.is_target for message in conversation.messages):
        raise RowError("nothing to learn", "there is no assistant turn to train on")
    parameters = {tool.name: tool.parameters for tool in conversation.tools}
    messages = []
    for number, message in enumerate(conversation.messages, 1):
        calls = tuple(
            _checked_call(call, parameters[call.name], f"message {number}, {call.name}: ") for call in message.calls
        )
        messages.append(replace(message, calls=calls) if calls else message)
    return replace(conversation, messages=tuple(messages))


def problem(arguments: JsonObject, parameters: JsonObject) -> str | None:
    try:
        _checked_call(Call("", arguments), parameters, "")
    except RowError as error:
        return str(error)
    return None


def with_defaults(arguments: JsonObject, parameters: JsonObject) -> JsonObject:
    """Optional arguments that are left out get their schema's default, at any depth."""
    try:
        schema = _schema(json.dumps(parameters))
        return schema.filled(arguments, [parameters])
    except SchemaError, Unresolvable, UnknownType, RecursionError, re.error, ValueError, TypeError, AttributeError:
        return arguments  # a broken schema has no defaults


def _checked_call(call: Call, parameters: JsonObject, where: str) -> Call:
    try:
        return Call(call.name, _schema(json.dumps(parameters)).check(call.arguments))
    except RowError as error:
        cause, detail = error.cause, error.detail
    except SchemaError as error:
        cause, detail = "invalid schema", f"{error.json_path.replace('$', 'parameters', 1)}: {error.message}"
    except Unresolvable as error:
        cause, detail = "invalid schema", f"the reference {error.ref} is not inside the schema"
    except UnicodeError:
        cause, detail = "broken text", "it is not valid Unicode; save the file as UTF-8"
    except RecursionError, re.error, UnknownType, OverflowError, ValueError:
        cause, detail = "invalid schema", "it refers to itself without end, or cannot be applied to these arguments"
    raise RowError(cause, where + detail[:_MAX_DETAIL])


class _Schema:
    """jsonschema takes a millisecond for each new schema, so a compiled validator passes the plain, valid cases."""

    def __init__(self, text: str) -> None:
        self._root = json.loads(text)
        self._compiled = None
        if '"$' not in text:  # no references, and no other dialect
            with suppress(ValueError):
                self._compiled = jsonschema_rs.Draft202012Validator(self._root, validate_formats=False)

    @cached_property
    def _validator(self) -> Any:
        has_dialect = isinstance(self._root.get("$schema"), str)
        dialect = validator_for(self._root, Draft202012Validator) if has_dialect else Draft202012Validator
        if has_dialect or not _META_SCHEMA.is_valid(self._root):
            dialect.check_schema(self._root)
        # An empty registry retrieves nothing, so a reference can reach neither the network nor a file.
        return dialect(self._root, registry=Registry())

    @cached_property
    def _resolver(self) -> Any:
        return Registry().resolver_with_root(DRAFT202012.create_resource(self._root))

    def check(self, arguments: JsonObject) -> JsonObject:
        has_passed = self._compiled is not None and self._compiled.is_valid(arguments)
        if error := None if has_passed else best_match(self._validator.iter_errors(arguments)):
            path = ".".join(map(str, error.absolute_path))
            cause = _CAUSES.get(str(error.validator), "invalid argument")
            raise RowError(cause, f"{path}: {error.message}" if path else error.message)
        return self._arranged(arguments, [self._root, {"properties": {}}], "")

    def _arranged(self, value: Any, declared: list[Any], path: str) -> Any:
        """Required keys first, then the others, each in schema order, as llama.cpp's grammar makes a model write them.

        JSON Schema allows keys that it does not list; a function does not, so they are refused here.
        """
        if not isinstance(value, dict | list):
            return value
        schemas = [schema for entry in declared for schema in self._applicable(value, entry)]
        if isinstance(value, list):
            return [
                self._arranged(item, [_item_schema(schema, index) for schema in schemas], f"{path}{index}.")
                for index, item in enumerate(value)
            ]
        listed = [key for schema in schemas for key in schema.get("properties", {}) if key in value]
        required = {key for schema in schemas for key in schema.get("required", [])}
        is_closed = any("properties" in schema for schema in schemas)
        arranged = {}
        for key in dict.fromkeys([*sorted(listed, key=lambda key: key not in required), *value]):
            own = [schema["properties"][key] for schema in schemas if key in schema.get("properties", {})]
            own = own or [entry for schema in schemas for entry in _unlisted_key_schemas(schema, key)]
            if is_closed and not own and key not in required:
                raise RowError("unknown argument", f"{path}{key} is not a parameter")
            arranged[key] = self._arranged(value[key], own, f"{path}{key}.")
        return arranged

    def filled(self, value: Any, declared: list[Any]) -> Any:
        if not isinstance(value, dict | list):
            return value
        schemas = [schema for entry in declared for schema in self._applicable(value, entry)]
        if isinstance(value, list):
            return [self.filled(item, [_item_schema(s, index) for s in schemas]) for index, item in enumerate(value)]
        required = {key for schema in schemas for key in schema.get("required", [])}
        listed = [(key, own) for s in schemas for key, own in s.get("properties", {}).items() if isinstance(own, dict)]
        defaults = {key: own["default"] for key, own in listed if "default" in own and key not in required}
        return {
            key: self.filled(item, [own for name, own in listed if name == key])
            for key, item in (defaults | value).items()
        }

    def _applicable(self, value: Any, schema: Any) -> Iterator[JsonObject]:
        """`schema` and those that it applies to this same value."""
        if not isinstance(schema, dict):
            return
        yield schema
        choices = [*schema.get("anyOf", []), *schema.get("oneOf", [])]
        parts = [*schema.get("allOf", []), *(choice for choice in choices if self._accepts(choice, value))]
        if "$ref" in schema:
            parts.append(self._resolver.lookup(schema["$ref"]).contents)
        if "if" in schema:
            parts.append(schema.get("then" if self._accepts(schema["if"], value) else "else"))
        parts += [part for key, part in schema.get("dependentSchemas", {}).items() if key in value]
        for part in parts:
            yield from self._applicable(value, part)

    def _accepts(self, schema: Any, value: Any) -> bool:
        return self._validator.evolve(schema=schema).is_valid(value)


_schema = lru_cache(maxsize=4096)(_Schema)


def _item_schema(schema: JsonObject, index: int) -> Any:
    leading = schema.get("prefixItems", [])
    return leading[index] if index < len(leading) else schema.get("items")


def _unlisted_key_schemas(schema: JsonObject, key: str) -> list[Any]:
    matching = [entry for pattern, entry in schema.get("patternProperties", {}).items() if re.search(pattern, key)]
    others = [schema.get(keyword, False) for keyword in ("additionalProperties", "unevaluatedProperties")]
    return matching or [entry for entry in others if entry is not False]
