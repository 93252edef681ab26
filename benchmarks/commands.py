"""Seconds that each command and the Python API take on a small input and on one ten times as large.

    python -m benchmarks.commands ROWS.jsonl [--model M] [--ask RUN] [--only NAME ...]

The source's rows are repeated, each with new words. Each timing is a whole process, start-up included.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.data import write_rows
from benchmarks.measuring import SMOLLM
from tooltune.inference import programs

# Rows in the small input: of the commands that only read, and of those that run the model.
_READ, _COMPUTED = 300, 10
_ASKED = 3

_CLIENT = """
import json, sys
from tooltune import Client, UserError
with Client(sys.argv[1], max_tokens=48) as client:
    for row in map(json.loads, open(sys.argv[2])):
        try:
            client.chat(row["messages"][:-1], tools=json.loads(row["tools"]))
        except UserError:  # a reply that is cut off or malformed took its time too
            pass
"""
_FUNCTIONS = """
import sys
from tooltune import Tool
for _ in range(int(sys.argv[1])):
    def convert(amount: float, currency: str = "EUR") -> float:
        "Converts money."
    Tool.from_function(convert).schema
"""

Timing = tuple[str, str, Callable[[], object]]  # name, size of the input, work


def python(*arguments: object, given: str = "", status: int = 0) -> None:
    done = subprocess.run([sys.executable, *map(str, arguments)], input=given, capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(done.stderr)


def tooltune(*arguments: object, **options: object) -> Callable[[], None]:
    return lambda: python("-m", "tooltune", *arguments, **options)


def serve(run: Path, requests: Path) -> None:
    port = programs.free_port()
    command = [sys.executable, "-m", "tooltune", "serve", str(run), "--port", str(port)]
    with programs.serving(command, port, "health") as url:
        python("-c", _CLIENT, f"{url}/v1", requests)


def timings(source: str, model: str, folder: Path, scale: int, asked_run: Path) -> Iterator[Timing]:
    """Those that need a trained run follow the one that makes it. Both sizes ask `asked_run`, so replies are alike."""
    many, few, asked = _READ * scale, _COMPUTED * scale, _ASKED * scale
    rows, train, requests, outputs = (folder / f"{name}.jsonl" for name in ("rows", "train", "requests", "outputs"))
    for path, count in ((rows, many), (train, few), (requests, _ASKED)):
        write_rows(source, count, path)
    # The same few requests with new words, since others would be longer or shorter.
    write_rows(str(requests), asked, requests)
    with outputs.open("w") as file:
        for row in map(json.loads, rows.read_bytes().splitlines()):
            expected = [call["function"] for call in row["messages"][-1].get("tool_calls", [])]
            output = "\n".join(f"Function call: {json.dumps(call)}" for call in expected) or "No."
            print(json.dumps({"tools": row["tools"], "expected": expected, "output": output}), file=file)
    run, recipe = folder / "run", ["smollm2-135m", f"model.name={model}", "eval.max_new_tokens=48"]
    own = [*recipe, f"data.train={train}", f"output_dir={run}", "data.validation_fraction=0.2"]

    yield "--help", "", tooltune("--help")
    yield "a recipe error", "", tooltune("run", "quickstart", "lora.rank=8", status=1)
    yield "init", "", tooltune("init", "-o", folder / "recipe.yaml")
    yield "data check", f"{many} rows", tooltune("data", "check", rows)
    yield "data check --model", f"{many} rows", tooltune("data", "check", rows, "--model", model)
    yield "data convert", f"{many} rows", tooltune("data", "convert", rows, "-o", folder / "converted.jsonl")
    yield "data show", f"{many} rows", tooltune("data", "show", rows, "--model", model, "--row", many)
    yield "score", f"{many} rows", tooltune("score", outputs)
    yield "Tool.from_function", f"{many} functions", lambda: python("-c", _FUNCTIONS, many)
    yield "train --dry-run", f"{many} rows", tooltune("train", *recipe, f"data.train={rows}", "--dry-run")
    yield "train", f"{few} rows", tooltune("train", *own)
    yield "eval", f"{few} rows", tooltune("eval", asked_run, "--data", train, "-o", folder / "eval")
    yield "export", f"{few // 5} rows", tooltune("export", run)
    yield "run, all current", f"{few} rows", tooltune("run", *own)
    yield "Client", f"{asked} requests", lambda: python("-c", _CLIENT, asked_run, requests)
    yield "serve", f"{asked} requests", lambda: serve(asked_run, requests)
    yield "chat", f"{scale} turns", tooltune("chat", asked_run, "--max-tokens=48", given="Say yes.\n/new\n" * scale)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a data source")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--only", nargs="+", help="the timings whose names start with one of these")
    parser.add_argument("--ask", type=Path, help="a released run to score and ask; by default the small one made here")
    arguments = parser.parse_args()

    print("| Command | Small input | Small, s | Ten times, s | Growth |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        sizes = ((small, 1), (large, 10))
        asked_run = arguments.ask or Path(small, "run")
        sides = (timings(arguments.source, arguments.model, Path(at), n, asked_run) for at, n in sizes)
        for (name, size, first), (*_, second) in zip(*sides, strict=True):
            if name.startswith(tuple(arguments.only or [""])):
                seconds = list(map(_timed, (first, second)))
                print(
                    f"| `{name}` | {size} | {seconds[0]:.2f} | {seconds[1]:.2f} | {seconds[1] / seconds[0]:.1f}x |",
                    flush=True,
                )


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
