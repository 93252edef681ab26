from __future__ import annotations

import datetime
import enum
import json
from functools import partial
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tests import calendar_tools
from tests.helpers import call_turn, read_source, tooltune, write_jsonl
from tooltune import Call, Tool, UserError
from tooltune.chat.functions import tools_in_file
from tooltune.inference.toolbox import Toolbox


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Stop(BaseModel):
    title: str
    day: datetime.date
    colour: Colour = Colour.RED


class Node(BaseModel):
    children: list[Node] = []


def execute(function, **arguments):
    toolbox = Toolbox([function])
    return toolbox.execute(Call(toolbox.tools[0].name, arguments), None)


def test_annotated_keeps_the_description_and_the_choices():
    assert Tool.from_function(calendar_tools.date_range).schema == {
        "name": "date_range",
        "description": "Get the dates of a past period.",
        "parameters": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "description": "How many units back.", "default": 3},
                "unit": {
                    "type": "string",
                    "description": "The unit.",
                    "enum": ["day", "week", "month"],
                    "default": "day",
                },
            },
        },
    }
    assert "invalid argument" in execute(calendar_tools.date_range, unit="year").error
    assert Tool.from_function(calendar_tools.current_time).parameters == {"type": "object", "properties": {}}


def test_nested_types_are_written_out_and_arrive_as_themselves():
    def plan(
        stops: list[Stop], /, schema: Literal["a", "b"], *, _note: Annotated[str, "A note."] | None = None
    ) -> Unknown:  # noqa: F821
        return stops, schema, _note

    parameters = Tool.from_function(plan).parameters
    assert parameters["required"] == ["stops", "schema"]
    assert parameters["properties"]["_note"]["anyOf"] == [
        {"type": "string", "description": "A note."},
        {"type": "null"},
    ]
    assert parameters["properties"]["stops"]["items"]["properties"] == {
        "title": {"type": "string"},
        "day": {"type": "string", "format": "date"},
        "colour": {"type": "string", "enum": ["red", "blue"], "default": "red"},
    }
    stop = {"title": "x", "day": "2027-01-04", "colour": "blue"}
    assert execute(plan, stops=[stop], schema="b").value == ([Stop(**stop)], "b", None)
    assert "stops.0.day" in execute(plan, stops=[stop | {"day": "soon"}], schema="b").error


def test_recursive_and_local_classes():
    class Local(BaseModel):
        tree: Node

    def count(given: Local, step: int = Field(2, ge=1)):
        return step * len(given.tree.children[0].children)

    assert execute(count, given={"tree": {"children": [{"children": [{}, {}]}]}}).value == 4
    assert execute(count, given={"tree": {"children": [{"children": [1]}]}}).error


def test_methods_async_functions_and_partials():
    class Account:
        async def pay(self, amount: float, user: str = "anyone"):
            return amount, user

    assert execute(Account().pay, amount=2).value == (2.0, "anyone")
    mine = partial(Account().pay, user="me")
    assert execute(mine, amount=2).value == (2.0, "me")
    assert "user is not a parameter" in execute(mine, amount=2, user="you").error


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    city (str): Its\n        name: any.\n    days: How many.\n\nReturns:\n    city: Something.",
        "Parameters\n----------\ncity : str\n    Its name: any.\ndays : int\n    How many.\n\nReturns\n-------\nstr",
        ":param city: Its name: any.\n:param int days: How many.\n:return: Something.",
        "Аргументы:\n    city: Its name: any.\n    days (int) — How many.\n\nВозвращает:\n    Что-то.",
        "参数：\n    city：Its name: any.\n    days（int）：How many.\n返回：\n    天气",
        "参数:\n    city: Its name: any.\n    days: How many.",
    ],
)
@pytest.mark.parametrize("summary", ["Weather.\n\nOf a city.", ""])
def test_docstring_styles(sections, summary):
    def weather(city: str, days: int): ...

    weather.__doc__ = f"\n{summary}\n\n{sections}\n"
    tool = Tool.from_function(weather)
    assert tool.description == summary
    assert [own["description"] for own in tool.parameters["properties"].values()] == ["Its name: any.", "How many."]


def test_what_cannot_be_a_tool_is_named():
    def odd(file: pytest.MonkeyPatch): ...

    with pytest.raises(UserError, match="A parameter of odd has a type"):
        Tool.from_function(odd)
    with pytest.raises(UserError, match="needs a name"):
        Tool.from_function(lambda: 1)


VALUES = st.sampled_from([None, True, 2, 2.5, "2", "day", "year", [], {"a": 1}])


@given(st.dictionaries(st.sampled_from(["count", "unit", "other"]), VALUES))
def test_a_function_runs_exactly_when_its_arguments_are_valid(arguments):
    is_valid = all((key, value) in (("count", 2), ("unit", "day")) for key, value in arguments.items())
    result = execute(calendar_tools.date_range, **arguments)
    assert result.value == ({"days": arguments.get("count", 3)} if is_valid else None)
    assert bool(result.error) != is_valid


def test_a_python_file_as_data_tools(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": "?"}, call_turn("date_range", {"unit": u})]} for u in ("day", "x")
    ]
    conversations, ledger = read_source(write_jsonl(tmp_path / "rows.jsonl", rows), tools=calendar_tools.__file__)
    assert [tool.name for tool in conversations[0].tools] == ["current_time", "date_range"]
    assert [entry["cause"] for entry in ledger.entries] == ["invalid argument"]

    (tmp_path / "tools.py").write_text("\ufeffprint('noise')\r\ndef date_range(unit: str): ...\r\n")
    arguments = ["data", "check", tmp_path / "rows.jsonl", f"data.tools={tmp_path / 'tools.py'}", "--json"]
    tooltune(*arguments[:1], "convert", *arguments[2:-1], "-o", tmp_path / "out.jsonl")
    assert len([json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]) == 2
    (tmp_path / "tools.py").write_text("\nimport absent\n")
    assert "tools.py, line 2: ModuleNotFoundError" in tooltune(*arguments, status=1).stderr


def test_a_return_type_that_only_a_type_checker_knows(tmp_path):
    path = tmp_path / "deferred.py"
    path.write_text(
        'def rate(colour: Colour) -> Unknown:\n    "Rates."\n\nfrom typing import Literal\nColour = Literal["red"]\n'
    )
    (tool,) = tools_in_file(path)
    assert tool.schema["parameters"]["properties"]["colour"]["type"] == "string"
    path.write_text("def rate(colour: Unknown): ...")
    with pytest.raises(UserError, match=r"A parameter of rate .*Unknown"):
        tools_in_file(path)
