"""A Python function as a tool: one pydantic model gives both its schema and the conversion of its arguments."""

import importlib.util
import inspect
import json
import operator
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo

from tooltune.chat.conversation import JsonObject, Tool
from tooltune.chat.docstrings import describe
from tooltune.chat.schemas import schema_of
from tooltune.errors import UserError, first_line

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def tool_of(function: Callable[..., Any]) -> Tool:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    name = getattr(inner, "__name__", type(inner).__name__)
    if not name.isidentifier():
        raise UserError(f"A tool needs a name, and {name} has none. Define it with def.")
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    # What a partial has fixed, such as a user's id, is not the model's to change.
    fixed = function.keywords if isinstance(function, partial) else {}
    # The fields are numbered, as a parameter may be called `schema` or `_private`.
    parameters = {
        f"field{number}": parameter
        for number, parameter in enumerate(signature.parameters.values())
        if parameter.kind not in _VARIADIC and parameter.name not in fixed
    }
    description, described = describe(inspect.getdoc(inner) or "", signature.parameters)
    try:
        fields: dict[str, Any] = {key: _field(inner, one, described.get(one.name)) for key, one in parameters.items()}
        model = create_model(name, **fields)
        schema = schema_of(TypeAdapter(model))
    except (PydanticUserError, NameError) as error:
        cause = first_line(error).partition(". ")[0]
        raise UserError(f"A parameter of {name} has a type that cannot be described to a model: {cause}.") from None

    def bind(arguments: JsonObject) -> Callable[[], Any]:
        values, bound = model.model_validate_json(json.dumps(arguments)), signature.bind_partial()
        for key, parameter in parameters.items():
            if (
                parameter.default is parameter.empty
                or isinstance(parameter.default, FieldInfo)
                or key in values.model_fields_set
            ):
                bound.arguments[parameter.name] = getattr(values, key)
        bound.apply_defaults()
        return lambda: function(*bound.args, **bound.kwargs)

    return Tool(name, description, schema, bind)


def _field(function: Any, parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    hint = Any if parameter.annotation is parameter.empty else _with_notes(_resolved(function, parameter.annotation))
    inner, *metadata = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    from_docstring = [Field(description=description)] if description else []
    annotation = Annotated[(inner, *from_docstring, *metadata, Field(alias=parameter.name))]  # type: ignore[valid-type]
    return annotation, ... if parameter.default is parameter.empty else parameter.default


def _resolved(function: Any, annotation: Any) -> Any:
    """One at a time, as the return type may be known only to a type checker."""
    holder, names = SimpleNamespace(__annotations__={"hint": annotation}), getattr(function, "__globals__", None)
    names = names or vars(inspect.getmodule(function) or object)
    try:
        return get_type_hints(holder, dict(names), include_extras=True)["hint"]
    except NameError:  # a postponed annotation may name a class of an enclosing function, which is still running
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is names]
        local = {name: value for frame in reversed(frames) for name, value in frame.f_locals.items()}
        return get_type_hints(holder, dict(names), local, include_extras=True)["hint"]


def _with_notes(hint: Any) -> Any:
    """In `Annotated`, a string is a description and a dict is more of the schema."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return Annotated[(_with_notes(parts[0]), *map(_note, parts[1:]))]
    if origin is Literal or (changed := tuple(map(_with_notes, parts))) == parts:
        return hint
    return reduce(operator.or_, changed) if origin in (Union, UnionType) else origin[changed]


def _note(note: Any) -> Any:
    if isinstance(note, str):
        return Field(description=note)
    return Field(json_schema_extra=note) if isinstance(note, dict) else note


def tools_in_file(path: Path) -> list[Tool]:
    """Runs the file. Its tools are the names in `__all__`, or else the public functions that it defines."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    specification = importlib.util.spec_from_file_location(f"tooltune_tools_{path.stem}", path)
    if not specification or not specification.loader:
        raise UserError(f"{path} is not a Python file.")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        with redirect_stdout(sys.stderr):  # standard output may be due to hold JSON
            # Not the loader's way, whose bytecode cache misses an edit within the same second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        exported = [getattr(module, name) for name in getattr(module, "__all__", [])]
    except (Exception, SystemExit) as error:
        lines = [
            f", line {frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(path)
        ]
        raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {first_line(error)}") from None
    own = [
        value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and name != "main"
        and callable(value)
        and not inspect.isclass(value)
        and getattr(value, "__module__", None) == module.__name__
    ]
    if not (functions := [value for value in exported if callable(value) and not inspect.isclass(value)] or own):
        raise UserError(f"{path} defines no public function.")
    return [tool_of(function) for function in dict.fromkeys(functions)]
