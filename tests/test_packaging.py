import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.helpers import weather_rows, write_jsonl

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_holds_the_recipes_the_template_and_the_bundled_set(tmp_path):
    python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    listing = python(
        "-c", "from tooltune.recipe_file import *; print(*shipped_recipes().values(), sep='\\n')", **elsewhere
    )
    assert listing.splitlines() == [
        str(tmp_path / "site/tooltune/configs" / path.name) for path in sorted(ROOT.glob("configs/*.yaml"))
    ]
    assert "[[Function call: " in python("-m", "tooltune", "data", "show", "quickstart", **elsewhere)


def test_the_benchmark_gives_tooltune_and_trl_the_same_rows_and_loss(tmp_path, tiny_llama):
    rows = write_jsonl(tmp_path / "rows.jsonl", weather_rows(18))
    options = ["--model", tiny_llama, "--steps", 1, "--peers", "trl-defaults", "--float32", "--validation-rows", 2]
    cells = python("-m", "benchmarks.training", rows, *options, cwd=ROOT).splitlines()[-1].split("|")
    for losses in cells[-3:-1]:  # of the first step, and on held-out rows after the last
        theirs, ours = map(float, losses.split(","))
        assert ours == pytest.approx(theirs, abs=2e-4)


def test_the_gpu_benchmark_in_its_tiny_mode():
    lines = python("-m", "benchmarks.gpu", "--tiny", cwd=ROOT).splitlines()
    assert sum(line.startswith("check passed") for line in lines) == 3
    results = [line.split(" | ") for line in lines if line.startswith(("| mixed", "| catalogue", "| one row"))]
    assert len(results) == 12
    assert all(float(cells[3].replace(",", "")) > 0 for cells in results), lines
