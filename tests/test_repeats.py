"""Rows that ask for a call again: each made call is asked for, and nothing else changes."""

import re
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import call_turn, write_jsonl
from tooltune.chat.conversation import Call, Conversation, Message, Tool
from tooltune.data.augment.mentions import mentions
from tooltune.data.augment.repeats import Repeater
from tooltune.data.checks import checked
from tooltune.data.job import Job
from tooltune.recipe_file import load_recipe

CITIES = ["Oslo", "Lima", "Kyiv", "Pune", "Graz", "Nice"]


def row(request, *calls, **schemas):
    tools = tuple(Tool(name, "", {"properties": {key: schemas.get(key, {}) for key in own}}) for name, own in calls)
    return Conversation(
        (Message("user", request), Message("assistant", calls=tuple(Call(*one) for one in calls))), tools
    )


REPEATER = Repeater(row(f"Fly to {city}.", ("fly", {"city": city})) for city in CITIES)


def variants(conversation):
    return [REPEATER.repeated(conversation, "and", Random(seed)) for seed in range(60)]


def requests(conversation):
    """With each other city as X, and each number as 0."""
    texts = (one.messages[0].text for one in variants(conversation))
    return {re.sub(r"\d+", "0", re.sub("|".join(CITIES[1:]), "X", text)) for text in texts}


def test_a_value_is_listed_or_its_sentence_is_said_again():
    made = requests(row("Hi. Is it cold in 'Oslo'? Thanks.", ("weather", {"city": "Oslo"})))
    assert {
        "Hi. Is it cold in 'Oslo' and 'X'? Thanks.",
        "Hi. Is it cold in 'Oslo', 'X' and 'X'? Thanks.",
        "Hi. Is it cold in 'Oslo'? Is it cold in 'X'? Thanks.",
    } <= made


def test_a_value_that_is_already_in_a_list_gets_no_neighbour():
    made = requests(row("Add 3 and 4.", ("add", {"a": 3, "b": 4})))
    assert made == {" ".join(["Add 0 and 0."] * count) for count in (1, 2, 3, 4)}


@given(st.sampled_from(CITIES), st.integers(10, 900) | st.sampled_from([0.25, 1.5, -3.75]), st.integers(0, 999))
def test_every_made_call_is_asked_for_and_the_other_calls_stay(city, days, seed):
    before = row(
        f"Play jazz. Show the weather in {city} for {days} days. Then stop.",
        ("play", {"genre": "Jazz"}),
        ("weather", {"city": city, "days": days, "unit": "C"}),
        ("stop", {}),
    )
    request, reply = checked(REPEATER.repeated(before, "and", Random(seed))).messages
    first, *repeated, last = reply.calls
    assert (first, repeated[0], last) == before.messages[1].calls
    assert 1 < len(repeated) == len({str(call) for call in repeated})
    assert {(call.arguments["unit"], type(call.arguments["days"])) for call in repeated} == {("C", type(days))}
    assert set(re.findall("|".join(CITIES), request.text)) == {call.arguments["city"] for call in repeated}
    assert set(re.findall(r"-?\d+(?:\.\d+)?", request.text)) == {str(call.arguments["days"]) for call in repeated}


def test_a_made_call_keeps_to_its_schema():
    limited = row("Fly to Oslo.", ("fly", {"city": "Oslo"}), city={"enum": ["Oslo", "Lima"]})
    assert {call.arguments["city"] for one in variants(limited) for call in one.messages[1].calls} == {"Oslo", "Lima"}


@pytest.mark.parametrize(
    "conversation",
    [
        row("Fly to Oslo, in Oslo's winter, to see Oslo.", ("fly", {"city": "Oslo"})),
        row("Fly to Oslo. Book a room there.", ("fly", {"city": "Oslo"}), ("book", {"place": "Oslo centre"})),
        row("Fly to Oslo with 2 bags.", ("fly", {"city": "Oslo"}), ("bags", {"count": 2})),
        row("Fly to the capital.", ("fly", {"city": "Oslo"})),
        Conversation(
            (*(one := row("Fly to Oslo.", ("fly", {"city": "Oslo"}))).messages, Message("tool", "ok")), one.tools
        ),
    ],
    ids=["said twice", "used by another call", "one sentence for two calls", "not said", "has a result"],
)
def test_a_row_whose_repeat_would_be_in_doubt_stays(conversation):
    assert all(one == conversation for one in variants(conversation))


@pytest.mark.parametrize(
    "request_text", ["On 2024-05-12.", "At 12:30.", "Pay 12.50.", "Pay 12,000.", "See a/12.", "B12"]
)
def test_a_part_of_a_larger_value_is_no_mention(request_text):
    assert not mentions(request_text, [Call("f", {"n": 12})])


def test_only_data_with_parallel_calls_gets_repeats_and_in_its_own_language(tmp_path):
    def asking(number, *names):
        turn = call_turn(names[0], {"n": number})
        turn["tool_calls"] += [call for name in names[1:] for call in call_turn(name, {})["tool_calls"]]
        return {
            "messages": [{"role": "user", "content": f"Пожалуйста, покажи мне заказ номер {number}"}, turn],
            "tools": [{"name": name, "parameters": {"type": "object", "properties": {"n": {}}}} for name in names],
        }

    def made(name, rows):
        source = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        job = Job(load_recipe("smollm2-135m", [f"data.train={source}", f"output_dir={tmp_path / name}"]))
        job.prepare_data(lambda _: None)
        return [one for one in job.data.conversations("train") if len(re.findall(r"\d+", one.messages[0].text)) > 1]

    single = [asking(100 * number, f"show_{number}") for number in range(1, 30)]
    assert not made("single", single)
    repeated = made("parallel", single + [asking(10000 * number, f"a{number}", f"b{number}") for number in range(1, 9)])
    assert repeated
    for request, reply in (one.messages for one in repeated):
        assert " и " in request.text
        assert re.findall(r"\d+", request.text) == [str(call.arguments["n"]) for call in reply.calls if call.arguments]
