"""Seconds per training step, tooltune beside stock SFTTrainer, on the same rows in one run.

    python -m benchmarks.training ROWS.jsonl [--steps N] [--peers NAME ...]

Each peer races a fresh tooltune. The two have processes of their own and take turns step by step, so a change in the
machine's speed meets both. The first step, which compiles and warms up, counts only towards the whole run.
"""

import argparse
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from benchmarks.contenders import CONTENDERS, DEVICE, Task, ranks
from benchmarks.measuring import SMOLLM
from benchmarks.models import Pretrained, RandomGemma
from benchmarks.stepping import Step, Stopwatch
from tooltune.chat.token_rows import TokenRow
from tooltune.chat.tokenizer import ChatTokenizer
from tooltune.config import DataSettings, FormatSettings, TrainingSettings
from tooltune.data.build import Inputs
from tooltune.data.packing import tokenized
from tooltune.data.reading import Ledger, read_examples
from tooltune.model import loading, lora, plain
from tooltune.model_files import ModelFiles

_HEADINGS = "Peer | s/step: peer, tooltune | Ratio | Whole run, s | Peak, GB | First loss | Validation loss"


@dataclass
class Result:
    start_seconds: float
    steps: list[Step] = field(default_factory=list)
    peak_bytes: int = 0
    validation_loss: float = 0

    @property
    def step_seconds(self) -> float:
        return mean(step.seconds for step in self.steps[1:])

    @property
    def whole_seconds(self) -> float:
        return self.start_seconds + sum(step.seconds for step in self.steps)


def _contend(name: str, task: Task, held_out: list[TokenRow], pipe: Connection, rank: int, port: int) -> None:
    # An empty cache, so that the whole run includes compilation.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(task.folder / f"compiled-{port}")
    if (count := ranks(name)) > 1:
        threads = max(1, torch.get_num_threads() // count)
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": 1}
        os.environ.update({key: str(value) for key, value in (place | meeting | {"OMP_NUM_THREADS": threads}).items()})
        torch.set_num_threads(threads)

    def report_and_wait(step: Step | None) -> None:
        pipe.send(step)
        pipe.recv()

    trainer = CONTENDERS[name](task)
    Stopwatch(trainer, report_and_wait)
    trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send((peak, None if rank else _validation_loss(task, trainer.model, held_out)))


@torch.no_grad()
def _validation_loss(task: Task, trained: Any, rows: list[TokenRow]) -> float:
    """Of the adapter alone, in stock PEFT and float32. In bfloat16, PEFT would round part of a small update away."""
    model = lora.add_adapter(task.load(), task.lora).float().eval()
    set_peft_model_state_dict(model, get_peft_model_state_dict(trained))
    return torch.cat([plain.row_losses(model, row.labelled()) for row in rows]).mean().item()


def _start(name: str, task: Task, held_out: list[TokenRow]) -> list[Connection]:
    """A pipe to each of the contender's ranks, once they are ready for their first step."""
    context, pipes = multiprocessing.get_context("spawn"), []
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for rank in range(ranks(name)):
        ours, theirs = context.Pipe()
        context.Process(target=_contend, args=(name, task, held_out, theirs, rank, port), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    return pipes


def _turn(pipes: list[Connection]) -> list[tuple]:
    for pipe in pipes:
        pipe.send("go")
    return [pipe.recv() for pipe in pipes]


def race(task: Task, held_out: list[TokenRow], names: list[str]) -> list[Result]:
    pipes, results = {}, {}
    for name in names:
        started = time.perf_counter()
        pipes[name] = _start(name, task, held_out)
        results[name] = Result(time.perf_counter() - started)
    for number in range(task.steps):
        for name, result in results.items():
            parts = [Step(*part) for part in _turn(pipes[name])]
            result.steps.append(max(parts)._replace(tokens=sum(part.tokens for part in parts)))
            print(f"step {number + 1} {name}: {result.steps[-1]}", file=sys.stderr)
        if not task.records and len({result.steps[-1].tokens for result in results.values()}) > 1:
            raise SystemExit("The contenders did not train on the same rows.")
    for name, result in results.items():
        peaks, losses = zip(*_turn(pipes[name]), strict=True)
        result.peak_bytes, result.validation_loss = sum(peaks), losses[0]
    for process in multiprocessing.active_children():
        process.join()
    return list(results.values())


def table_row(name: str, theirs: Result, ours: Result) -> str:
    cells = [
        f"{theirs.step_seconds:.2f}, {ours.step_seconds:.2f}",
        f"{theirs.step_seconds / ours.step_seconds:.2f}x",
        f"{theirs.whole_seconds:.0f}, {ours.whole_seconds:.0f}",
        f"{theirs.peak_bytes / 1e9:.1f}, {ours.peak_bytes / 1e9:.1f}",
        f"{theirs.steps[0].loss:.4f}, {ours.steps[0].loss:.4f}",
        f"{theirs.validation_loss:.4f}, {ours.validation_loss:.4f}",
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    peers = [name for name in CONTENDERS if name.startswith("trl")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", help="a data source")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--random-gemma", action="store_true", help="a small Gemma-2, on the tokens of --model")
    parser.add_argument("--steps", type=int, default=5, help="timed steps after the first")
    parser.add_argument("--rows-per-step", type=int, default=8)
    parser.add_argument("--validation-rows", type=int, default=8, help="the last rows, which are not trained on")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--compile", action="store_true", help="set training.torch_compile for tooltune")
    parser.add_argument("--floor", action="store_true", help="in tooltune's place, only the frozen weights' products")
    parser.add_argument("--peers", nargs="+", choices=peers, default=["trl-tuned-2-ranks", "trl-defaults"])
    arguments = parser.parse_args()

    files, ledger = ModelFiles.locate(arguments.model), Ledger()
    examples = read_examples(Inputs.locate(DataSettings(train=arguments.rows)).train, ledger)
    tokenizer, context = ChatTokenizer(files, FormatSettings()), files.config["max_position_embeddings"]
    rows = [row for example in tokenized(examples, ledger, tokenizer, context) for row in example.token_rows]
    size, held_out = arguments.rows_per_step, rows[-arguments.validation_rows :]
    rows = rows[: (len(rows) - len(held_out)) // size * size]  # every step is a full one
    model = RandomGemma("small") if arguments.random_gemma else Pretrained(files)
    dtype = torch.float32 if arguments.float32 else loading.choose_dtype(TrainingSettings())
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    with tempfile.TemporaryDirectory() as folder:
        ours = {"torch_compile": True} if arguments.compile else {}
        task = Task(model, rows, size, arguments.steps + 1, Path(folder), dtype, our_settings=ours)
        print(f"{arguments.rows}: {arguments.steps} steps of {size} rows, {dtype}, {device}")
        print(f"| {_HEADINGS} |\n|{'---|' * 7}")
        rival = "frozen-products" if arguments.floor else "tooltune"
        for peer in arguments.peers:
            print(table_row(peer, *race(task, held_out, [peer, rival])), flush=True)


if __name__ == "__main__":
    main()
