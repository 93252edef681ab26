"""BFCL mode against the checker in the `bfcl-eval` package."""

import copy
import json
import sys
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from tests.helpers import tooltune
from tooltune.chat.conversation import Call
from tooltune.chat.reply import Reply
from tooltune.eval import bfcl

pytestmark = pytest.mark.skipif(not find_spec("bfcl_eval"), reason="bfcl-eval is not installed; `make test` does that")


@pytest.fixture(scope="module")
def their_verdict():
    # The real table imports every provider's client. The checker asks it only whether dots in names are replaced.
    models = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=models)
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    def verdict(functions, calls, answers, category):
        output = [{call.name: copy.deepcopy(call.arguments)} for call in calls]
        try:
            return ast_checker(functions, output, answers, Language.PYTHON, category, "any")["valid"]
        except AttributeError, TypeError:  # it crashes on some wrong shapes, which then earn nothing
            return False

    return verdict


@pytest.fixture(params=["shared", "live"])
def files(request):
    if request.param == "shared":
        return bfcl.find_files(request.getfixturevalue("public_data") / "bfcl")
    found = bfcl.find_files(Path(find_spec("bfcl_eval").origin).with_name("data"))
    return {name: path for name, path in found.items() if name.startswith("live")}


def changed(value, random):
    if isinstance(value, dict | list) and value and random.random() < 0.8:
        value = copy.copy(value)
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if random.random() < 0.25:
            del value[key]
        else:
            value[key] = changed(value[key], random)
        return value
    options = [None, True, 0, "", [], {}, [value], str(value)]
    if isinstance(value, str):
        options += 2 * [value.upper(), value.replace(" ", "_") + ".", value + "s", value.replace("'", '"')]
    elif isinstance(value, int | float):
        options += 2 * [float(value), int(value), value + 1]
    elif isinstance(value, dict):
        options += 4 * [value | {"other": 1}]
    return random.choice(options)


def perturbed(calls, answers, random):
    calls, place = list(calls), random.randrange(len(calls))
    call, allowed = calls[place], next(iter(answers[place].values()))
    match random.randrange(10):
        case 0:
            random.shuffle(calls)
        case 1:
            calls[place : place + 1] = random.choice([[], [call, call], [calls[0]], [Call("other", call.arguments)]])
        case 2 | 3 if allowed:
            key = random.choice(list(allowed))
            calls[place] = Call(call.name, call.arguments | {key: random.choice(allowed[key] or [""])})
        case _:
            arguments = changed(call.arguments, random)
            calls[place] = Call(call.name, arguments if isinstance(arguments, dict) else {})
    return calls


def test_the_same_verdicts_on_right_and_perturbed_answers(files, their_verdict):
    random, right, others = Random(0), Counter(), Counter()
    for category, path in files.items():
        cases = bfcl.read_cases(category, path)
        questions = list(map(json.loads, path.read_bytes().splitlines()))
        assert len(cases) == len(questions)
        if category.endswith("relevance"):
            replies = [Reply("", "No."), Reply("", "", (Call("f", {}),)), Reply("", "", error="bad"), Reply("", "")]
            for case in cases:
                verdicts = [(out["correct"], out["strictly_correct"]) for out in map(case.own_rule, replies)]
                wanted = (
                    [(1, 1), (0, 0), (1, 0), (1, 0)] if "irrelevance" in category else [(0, 0), (1, 1), (0, 0), (0, 0)]
                )
                assert verdicts == wanted
            continue
        answer_rows = map(json.loads, (path.parent / "possible_answer" / path.name).read_bytes().splitlines())
        for case, question, answer in zip(cases, questions, answer_rows, strict=True):
            reference, truth = case.conversation.messages[-1].calls, answer["ground_truth"]
            for calls in [reference, *(perturbed(reference, truth, random) for _ in range(12))]:
                theirs = their_verdict(question["function"], calls, truth, category)
                ours = case.own_rule(Reply("", "", tuple(calls)))
                assert ours["correct"] == theirs == (ours["reason"] is None), (question["id"], calls)
                (right if calls is reference else others)[theirs] += 1
    assert right[True] > 0.98 * right.total() >= 980
    assert min(others[True], others[False]) > 2000


def test_eval_on_a_bfcl_folder(public_data, tiny_llama, tmp_path):
    for source in (public_data / "bfcl").rglob("*.json"):
        copied = tmp_path / "bfcl" / source.relative_to(public_data / "bfcl")
        copied.parent.mkdir(parents=True, exist_ok=True)
        copied.write_bytes(b"".join(source.read_bytes().splitlines(keepends=True)[:3]))
    command = ["eval", tiny_llama, "--data", tmp_path / "bfcl", "eval.max_new_tokens=3", "-o", tmp_path / "out"]
    found = json.loads(tooltune(*command, "data.config=simple_python,irrelevance", "--json").stdout)
    assert {name: own["counts"]["accuracy"] for name, own in found["bfcl"].items()} == {
        "simple": [0, 3],
        "irrelevance": [3, 3],
    }
    assert "loss" not in found
    assert "BFCL irrelevance, strict" in tooltune(*command, "--overwrite").stdout
    assert "some of the BFCL categories" in tooltune(*command, "data.config=java", status=1).stderr
