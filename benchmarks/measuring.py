"""What the benchmarks have in common."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tooltune(*arguments: object) -> str:
    """A command's standard output."""
    command = [sys.executable, "-m", "tooltune", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def watched(command: list[str]) -> tuple[float, int]:
    """A command's seconds, and the most resident bytes that it and its children held together."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak
