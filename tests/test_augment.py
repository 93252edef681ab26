"""Augmentation: what it makes, what it leaves alone, and that made rows are sound."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import SMOLLM, call_turn, read_jsonl, read_source, tooltune, write_jsonl
from tests.strategies import labelled_rows
from tooltune.chat.conversation import Call, Conversation, Message, Tool
from tooltune.chat.prefix_tree import build_tree, families
from tooltune.data.augment import languages
from tooltune.data.augment.likeness import Described, Likeness, Need
from tooltune.data.augment.masking import masked
from tooltune.data.checks import checked
from tooltune.data.job import Job
from tooltune.data.packing import token_rows
from tooltune.recipe_file import load_recipe
from tooltune.training import lanes

# Tools of one topic can stand in for each other. Each is a name, a description and a parameter.
TOPICS = {
    "What is the weather in {}?": [
        ("get_weather", "Get the weather in a city.", "city"),
        ("fetchForecast", "Tells whether it will rain or shine.", "city"),
        ("meteo", "Current weather of a place.", "place"),
    ],
    "Please translate the word {} for me.": [
        ("translate_text", "Translate into English.", "text"),
        ("getTranslation", "Renders a phrase in another language.", "phrase"),
    ],
    "Start playing the song {}, please.": [("play_song", "Play a song.", "title")],
    "How much does a share of {} cost today?": [("get_stock_price", "Get the price of a stock.", "ticker")],
    "Book a flight to {} for me.": [("book_flight", "Book a flight.", "destination")],
    "Find me a recipe that uses {}.": [("search_recipes", "Search for recipes.", "ingredient")],
    "Where is my parcel with the number {}?": [("track_parcel", "Track a parcel.", "number")],
    "Switch on the lamp in the {} room.": [("lamp_on", "Switch a lamp on.", "room")],
    "What does the word {} rhyme with?": [("find_rhymes", "Find rhymes.", "word")],
    "Delete the file that is called {}.": [("delete_file", "Delete a file.", "path")],
}
TOPIC_OF = {name: topic for topic, tools in TOPICS.items() for name, *_ in tools}
REFUSAL = languages.PHRASES["en"].refusal


def schema(name, description, key):
    properties = {key: {"type": "string", "description": f"Which {key}."}}
    return {"name": name, "description": description, "parameters": {"type": "object", "properties": properties}}


def varied_rows(copies=4, ask=lambda topic, value: topic.format(value)):
    return [
        {
            "messages": [{"role": "user", "content": ask(topic, value)}, call_turn(tool[0], {tool[2]: value})],
            "tools": [schema(*tool)],
        }
        for topic, tools in TOPICS.items()
        for place, tool in enumerate(tools)
        for value in (f"X{place}{number}" for number in range(copies))
    ]


def topic_of(request):
    return next(topic for topic in TOPICS if request.startswith(topic.partition("{")[0]))


@pytest.fixture
def build(tmp_path):
    def built(rows, *overrides, name="run"):
        source = rows if isinstance(rows, str) else write_jsonl(tmp_path / "rows.jsonl", rows)
        job = Job(load_recipe("smollm2-135m", [f"data.train={source}", f"output_dir={tmp_path / name}", *overrides]))
        job.prepare_data(lambda _: None)
        return job.data

    return built


@pytest.mark.parametrize("seed", range(4))
def test_no_added_tool_and_no_tool_beside_a_refusal_could_answer(build, seed):
    everywhere = ["augment.distractors=1", "augment.refusals=1"]
    data = build(varied_rows(), *everywhere, "augment.max_distractors=4", f"data.seed={seed}")
    kinds = Counter()
    for row in data.conversations("train"):
        request, reply = row.messages
        answering = [tool.name for tool in row.tools if TOPIC_OF[tool.name] == topic_of(request.text)]
        assert answering == [call.name for call in reply.calls]
        assert len(row.tools) > 1
        kinds[reply.text] += 1
    rows = data.summary["counts"]["train"]
    assert kinds == {"": rows, REFUSAL: rows}


def test_validation_is_untouched_and_lends_nothing(build, tmp_path):
    secret = {"messages": [{"role": "user", "content": "Feed the cat."}, call_turn("feed", {"pet": "cat"})]}
    held = write_jsonl(tmp_path / "held.jsonl", [secret | {"tools": [schema("feed", "Feeds.", "pet")]}])
    data = build(varied_rows(), f"data.validation={held}", "augment.distractors=1", "augment.mask_names=0.5")
    assert data.conversations("validation") == read_source(held)[0]
    assert "feed" not in (data.folder / "train.jsonl").read_text().lower()
    plain, augmented = build(varied_rows(), "augment.mode=none", name="a"), build(varied_rows(), name="b")
    assert plain.tokens("validation") == augmented.tokens("validation")
    assert plain.summary["augmentation"]["made"] == {}


def test_made_rows_of_real_data_pass_the_checks_and_are_the_stored_tokens(build, public_data, smollm_tokenizer):
    data = build(str(public_data / "glaive/en.json"), "augment.mask_names=0.5", "training.max_length=700")
    rows, ledger = read_source(data.folder / "train.jsonl")
    assert not ledger.entries
    assert min(data.summary["augmentation"]["made"][name] for name in ("distractors", "mask_names", "refusals")) > 20
    stored = [row for record in data.tokens("train").to_pylist() for row in token_rows(record)]
    for row, tokens in zip(rows, stored, strict=True):
        (whole,) = smollm_tokenizer.tokenize(row)
        assert whole.tokens[: len(tokens.tokens)].tolist() == tokens.tokens.tolist()
        assert len(tokens.tokens) <= 700


def test_a_refusal_shares_its_listing_with_a_call_and_stays_in_its_lane(build):
    records = build(varied_rows(), "augment.refusals=1").tokens("train").to_pylist()[::5]
    pairs = [[row.labelled() for row in token_rows(record)] for record in records]
    for call, refusal in pairs:
        assert len(build_tree([call, refusal])) < len(call.tokens) + 45
    planned = lanes.plan([row for pair in pairs for row in pair], 4096)
    assert len(planned.lanes) == 2
    assert planned.nodes <= sum(len(build_tree(pair)) for pair in pairs)


@given(st.lists(labelled_rows(), min_size=1, max_size=6))
def test_families_hold_each_row_once(rows):
    assert sorted(id(row) for family in families(rows) for row in family) == sorted(map(id, rows))


def test_a_fixed_catalogue_keeps_its_listing_beside_varied_rows(build):
    catalogue = [schema(*tools[0]) for tools in TOPICS.values()]
    fixed = [row | {"tools": catalogue} for row in varied_rows(2, lambda topic, value: topic.format(f"own {value}"))]
    fixed = [row for row in fixed if any(tool["name"] in str(row["messages"]) for tool in catalogue)]
    data = build(fixed + varied_rows())
    assert "share a fixed catalogue and stay as they are; " in data.summary["augmentation"]["plan"]
    kept = [row for row in data.conversations("train") if "own" in row.messages[0].text and row.messages[1].calls]
    assert kept
    assert all([tool.schema for tool in row.tools] == catalogue for row in kept)

    asked_for = build(fixed, "augment.mode=all", "augment.refusals=1", "augment.refusal= No. ", name="asked")
    declined = [row for row in asked_for.conversations("train") if row.messages[1].text == "No."]
    assert len(declined) == asked_for.summary["counts"]["train"]
    assert all(topic_of(row.messages[0].text) not in {TOPIC_OF[tool.name] for tool in row.tools} for row in declined)


def test_refusals_are_in_the_language_of_the_request_or_are_not_made(tmp_path, build):
    russian = varied_rows(2, lambda topic, value: f"Пожалуйста, сделай это для меня: {value} {len(topic)} {topic[:4]}")
    assert {row.messages[1].text for row in build(russian).conversations("train")} == {
        "",
        languages.PHRASES["ru"].refusal,
    }
    finnish = varied_rows(2, lambda topic, value: f"Voisitko ystävällisesti tehdä tämän minulle {value} {len(topic)}")
    assert "refusals" not in build(finnish, name="finnish").summary["augmentation"]["made"]


def test_each_built_in_refusal_is_in_its_own_language():
    from py3langid import rank

    for code, (sentence, _) in languages.PHRASES.items():
        assert code in [language for language, _ in rank(sentence)[:2]]


def test_the_seed_alone_decides_the_rows_even_across_pools_and_processes(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", varied_rows(6))
    script = (
        "import sys; from tooltune.data.augment import rows; rows._POOL_ROWS = 40;"
        "from tooltune.data.job import Job; from tooltune.recipe_file import load_recipe;"
        "Job(load_recipe('smollm2-135m', sys.argv[1:])).prepare_data(lambda _: None)"
    )
    written = []
    for hash_seed in "12":
        run, held = tmp_path / hash_seed, write_jsonl(tmp_path / "held.jsonl", varied_rows(7)[-1:])
        overrides = [f"data.train={rows}", f"data.validation={held}", f"output_dir={run}", "augment.mask_names=0.5"]
        overrides.append("augment.refusals=1")
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        subprocess.run([sys.executable, "-c", script, *overrides], env=environment, check=True)
        written.append(read_jsonl(run / "data/train.jsonl"))
    assert written[0] == written[1]
    assert len(written[0]) == 2 * len(varied_rows(6))


def test_check_and_dry_run_say_what_will_be_trained(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", varied_rows())
    assert "have varied tools and get distractors" in tooltune("data", "check", rows).stdout
    assert "280 training rows share a fixed catalogue and stay" in tooltune("data", "check", "quickstart").stdout
    command = ["train", "smollm2-135m", f"model.name={SMOLLM}", f"data.train={rows}", "--dry-run", "--json"]
    augmented, plain = (json.loads(tooltune(*command, f"augment.mode={mode}").stdout) for mode in ("auto", "none"))
    assert augmented["steps"] == plain["steps"]
    assert augmented["tokens"] > 1.5 * plain["tokens"]


def test_a_run_keeps_the_default_shares_that_it_started_with(tmp_path, tiny_llama):
    rows = write_jsonl(tmp_path / "rows.jsonl", varied_rows())
    own = [f"model.name={tiny_llama}", f"data.train={rows}", "training.max_steps=1", "training.eval_strategy=no"]

    def train(name, *overrides, status=0):
        return tooltune(
            "train", "smollm2-135m", *own, f"output_dir={tmp_path / name}", *overrides, status=status
        ).stderr

    assert "refusals 50%" in train("new")
    assert "train: current" in train("new")

    # As version 0.1.0 left it, whose defaults were these, and were named neither here nor in the stamp.
    train("old", "augment.refusals=1", "augment.repeats=0")
    record, stamp = tmp_path / "old/run.json", tmp_path / "old/data/.stage.json"
    record.write_text(json.dumps({key: json.loads(record.read_bytes())[key] for key in ("format_version", "model")}))
    stored = json.loads(stamp.read_bytes())
    del stored["inputs"]["augment.refusals"], stored["inputs"]["augment.repeats"]
    stamp.write_text(json.dumps(stored))
    for _ in range(2):
        assert "data: current\ntrain: current" in train("old")
    assert re.search(r"refusals: 1.0\n.*repeats: 0.0\n", (tmp_path / "old/config.yaml").read_text(), re.DOTALL)
    assert "refusals 100%" in tooltune("data", "check", "smollm2-135m", *own, f"output_dir={tmp_path / 'old'}").stdout
    dry_run = ["train", "smollm2-135m", *own, "--dry-run", "--json"]
    as_asked = tooltune(*dry_run, f"output_dir={tmp_path / 'none'}", "augment.refusals=1").stdout
    as_kept = tooltune(*dry_run, f"output_dir={tmp_path / 'old'}").stdout
    assert json.loads(as_kept)["tokens"] == json.loads(as_asked)["tokens"]
    assert "changed: training rows" in train("old", "augment.refusals=0.5", status=1)


def test_a_tool_that_a_refused_turn_asks_for_is_no_distractor():
    weather, flight, song = (
        Described(Tool(**schema(*tool)))
        for tool in (
            ("weather", "Sky.", "city"),
            ("book_flight", "Reserves a seat.", "to"),
            ("播放", "播放歌曲", "name"),
        )
    )
    messages = [Message("user", "Rain?"), Message("assistant", calls=(Call("weather", {}),)), Message("tool", "yes")]

    def need(request):
        return Need.of(
            Conversation((*messages, Message("user", request), Message("assistant", "No.")), (weather.tool,))
        )

    likeness = Likeness([Need([tool], frozenset()) for tool in (weather, flight, song)])
    assert [likeness.could_answer(tool, need("Any flights?")) for tool in (flight, song)] == [True, False]
    assert [likeness.could_answer(tool, need("请给我播放一首歌曲")) for tool in (flight, song)] == [False, True]


keys = st.lists(st.sampled_from(["city", "user_id", "type", "required", "ключ"]), unique=True)


@given(st.dictionaries(st.sampled_from(["a_b", "getC", "d"]), keys, min_size=1), st.integers(0, 99))
def test_masking_renames_a_listing_and_its_calls_alike(listed, seed):
    def parameters(own):
        return {"properties": {key: {"description": f"Number {n}."} for n, key in enumerate(own)}, "required": own[:1]}

    tools = tuple(Tool(name, f"Tool {n}.", parameters(own)) for n, (name, own) in enumerate(listed.items()))
    calls = tuple(Call(name, {key: {key: 1} for key in own}) for name, own in listed.items())
    row = Conversation((Message("user", "Go."), Message("assistant", calls=calls)), tools)
    changed = checked(masked(row, Random(seed)))

    def meaning(conversation):
        by_name = {tool.name: tool for tool in conversation.tools}
        return [
            (tool.description, [(tool.parameters["properties"][key], value) for key, value in call.arguments.items()])
            for call in conversation.messages[1].calls
            for tool in [by_name[call.name]]
        ]

    assert meaning(changed) == meaning(row)
    for before, after in zip(row.tools, changed.tools, strict=True):
        assert before.name != after.name
        assert not before.parameters["properties"].keys() & after.parameters["properties"].keys()


def test_a_name_that_the_row_mentions_or_depends_on_is_not_masked():
    described = {"user_id": {"description": "Who."}, "bare": {}, "note": {"description": "Sent to user_id."}}
    tools = (
        Tool("send_note", "Sends.", {"properties": described}),
        Tool("nameless", "", {"properties": {"x": {"description": "X."}}, "anyOf": [{"required": ["x"]}]}),
    )
    changed = masked(Conversation((Message("system", "Prefer send_note."),), tools), Random(0))
    assert changed.tools[1] == tools[1]
    assert changed.tools[0].name == "send_note"
    assert changed.tools[0].parameters["properties"].keys() & described.keys() == {"user_id", "bare"}
