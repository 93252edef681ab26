"""Correctness checks on a GPU, then Gemma-2-9B with random weights, tooltune beside TRL. Nothing is downloaded.

    python -m benchmarks.gpu [--tiny]

It needs an 80 GB card, and starts no new measurement after eight minutes. The rows are random tokens in the shape of
two workloads: `mixed`, where each row has its own tools, and `catalogue`, where all have the same ones.
"""

import argparse
import gc
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.contenders import CONTENDERS, DEVICE, Task
from benchmarks.models import RandomGemma
from benchmarks.stepping import Step, Stopwatch
from tooltune.chat.token_rows import Span, TokenRow
from tooltune.config import LoraSettings, TrainingSettings
from tooltune.errors import first_line
from tooltune.model import loading, lora
from tooltune.model.footprint import GB
from tooltune.model.self_check import choose_path
from tooltune.model.tree_forward import Kernels

_LAST_START_SECONDS = 8 * 60
_ON_GPU = DEVICE.type == "cuda"
# Tokens that all rows share, the mean of a row's own, and the share of those that is trained.
_WORKLOADS = {"mixed": (20, 340, 0.29), "catalogue": (1480, 220, 0.4), "one row": (3000, 1097, 1.0)}
# In order of importance, as the last may be skipped.
_RUNS = [
    *((workload, False, name) for workload in ("mixed", "catalogue") for name in ("tooltune", "trl-defaults")),
    ("one row", True, "tooltune"),
    *((workload, False, "trl-packed") for workload in ("mixed", "catalogue")),
    *((workload, False, "trl-packed-compiled") for workload in ("mixed", "catalogue")),
    *(("mixed", True, name) for name in ("tooltune", "trl-defaults", "trl-packed")),
]


def random_rows(workload: str, count: int, shrink: int) -> list[TokenRow]:
    shared, own, trained = _WORKLOADS[workload]
    random, vocabulary = np.random.default_rng(0), 256_000 if shrink == 1 else 512
    prefix, rows = random.integers(3, vocabulary, shared // shrink), []
    for _ in range(count):
        size = max(2, round(own / shrink * (1 if workload == "one row" else random.gamma(5, 0.2))))
        tokens = np.concatenate([prefix, random.integers(3, vocabulary, size)]).astype(np.int32)
        rows.append(TokenRow(tokens, [Span(0, len(tokens) - max(1, round(trained * size)), len(tokens))]))
    return rows


def check(dtype: torch.dtype, nf4: bool) -> bool:
    """The self-check of every run, on a tiny Gemma-2 with weights large enough for its soft-caps to matter."""
    base = RandomGemma("tiny").load(dtype, DEVICE, nf4)
    base.config.final_logit_softcapping = 0.5
    for layer in base.model.layers:
        layer.self_attn.attn_logit_softcapping, layer.self_attn.scaling = 2.0, 10.0
    lora.add_adapter(base, LoraSettings()).train()
    # The layers of the 9B model get the same check when they are compiled, before its first step.
    notice = choose_path(base, Kernels(attention=_ON_GPU), DEVICE).notice
    print(f"check {'FAILED' if notice else 'passed'}: loss and gradients in {dtype}{' over NF4' * nf4}. {notice or ''}")
    torch.compiler.reset()
    return not notice


def measure(name: str, task: Task) -> str:
    steps: list[Step] = []
    trainer = CONTENDERS[name](task)
    if _ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    _limit_memory(task.our_settings.get("max_memory_gb"))
    Stopwatch(trainer, lambda step: steps.append(step) if step else None)
    try:
        trainer.train()
    finally:
        _limit_memory(None)
    timed = steps[len(steps) // 2 :]  # the others compile and warm up
    seconds, _, tokens, distinct = (sum(column) for column in zip(*timed, strict=True))
    peak = f"{torch.cuda.max_memory_reserved() / GB:.1f}" if _ON_GPU else "-"
    return f"{tokens / seconds:,.0f} | {distinct / seconds:,.0f} | {peak} | {steps[0].loss:.4f}"


def _limit_memory(gb: float | None) -> None:
    """Makes the card run out of memory as a smaller one would."""
    if _ON_GPU:
        torch.cuda.set_per_process_memory_fraction(gb * GB / torch.cuda.mem_get_info()[1] if gb else 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a tiny model and short rows, on any device")
    tiny, started = parser.parse_args().tiny, time.monotonic()
    if not _ON_GPU and not tiny:
        sys.exit("There is no GPU. --tiny runs the same code on a CPU.")
    print(torch.cuda.get_device_name() if _ON_GPU else "CPU", f"with torch {torch.__version__}")
    passed = [check(*case) for case in ((torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True))]

    print(f"| Rows | Method | Trainer | Tokens/s | Distinct tokens/s | Peak, GB | First loss |\n|{'---|' * 7}")
    model, dtype = RandomGemma("tiny" if tiny else "9b"), loading.choose_dtype(TrainingSettings())
    with tempfile.TemporaryDirectory() as folder, torch.compiler.set_stance("force_eager" if tiny else "default"):
        for workload, nf4, name in _RUNS:
            size, steps = 1 if workload == "one row" else 4 if tiny else 32, 2 if tiny else 4
            rows = random_rows(workload, size * steps, shrink=20 if tiny else 1)
            task = Task(model, rows, size, steps, Path(folder), dtype, nf4)
            if workload == "one row":
                task = replace(task, our_settings={"max_memory_gb": 16})
            try:
                is_late = time.monotonic() - started > _LAST_START_SECONDS
                figures = "skipped for time" if is_late else measure(name, task)
            except Exception as error:  # one trainer's failure should not cost the others' figures
                figures = f"failed: {first_line(error)}"
                passed.append(name != "tooltune")
            print(f"| {workload} | {'QLoRA' if nf4 else 'LoRA'} | {name} | {figures} |", flush=True)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
